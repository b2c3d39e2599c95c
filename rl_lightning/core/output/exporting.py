"""A policy as a file that runs without this library: ONNX, or a program of `torch.export`."""

import copy
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import named_leaves
from rl_lightning.errors import Error, SettingError, quietly, require_extra
from rl_lightning.files import FilePath, check_output, replacing
from rl_lightning.networks import Policy, nesting
from rl_lightning.networks.team_policy import MemberPolicy, TeamPolicy

_EXAMPLES = 3  # a batch of one would be taken for a constant


class Exported(Protocol):
    """What exporting needs of an agent."""

    policy: Policy

    @property
    def saw_action_masks(self) -> bool: ...


class _Flat(nn.Module):
    """A policy with a tensor for each input."""

    def __init__(self, policy: Policy, masked: bool) -> None:
        super().__init__()
        self.policy, self.keys, self.masked = policy.exportable(), list(policy.observations.leaves), masked
        # Users give one entry for each option. The policy pads choices that have fewer options than the widest.
        exists = torch.tensor(policy.actions.maskable.exists if masked else [True])
        self.exists, self.option = exists, exists.flatten().cumsum(0).view_as(exists) - 1

    def forward(self, *inputs: Tensor) -> Any:
        entries, rest = inputs[: len(self.keys)], inputs[len(self.keys) :]
        observation = entries[0] if self.keys == [""] else dict(zip(self.keys, entries, strict=True))
        action_mask = rest[0][:, self.option] & self.exists if self.masked else None
        return self.policy(observation, action_mask, *rest[self.masked :])


def _examples(policy: Policy, masked: bool) -> dict[str, np.ndarray]:
    observation = named_leaves(policy.observations.zeros(_EXAMPLES, *filter(None, [policy.history])))
    inputs = {}
    for key, array in observation.items():
        lowest = np.asarray(getattr(policy.observations.leaves[key], "start", 0), array.dtype)
        inputs[f"observation/{key}" if key else "observation"] = array + lowest
    if masked:
        inputs["action_mask"] = np.ones((_EXAMPLES, policy.actions.maskable.options), bool)
    return inputs | {name: np.stack([first] * _EXAMPLES) for name, first in policy.carried().items()}


def _output_names(policy: Policy) -> list[str]:
    actions = [nesting.key_of(("action", *path)) for path, _ in nesting.walk(policy.actions.space)]
    return [*actions, *(f"next_{name}" for name in policy.carried())]


def policy_of(agent: Exported, member: str | int | None) -> Policy:
    """The agent's policy, or that of a member of its team."""
    if member is None:
        return agent.policy
    if not isinstance(agent.policy, TeamPolicy):
        raise SettingError(
            f"member names an agent of a team, and a {type(agent).__name__} has one policy. Leave it out."
        )
    return agent.policy.member(member)


def export(
    agent: Exported,
    output: FilePath,
    *,
    member: str | int | None = None,
    action_mask: bool | None = None,
    overwrite: bool = False,
) -> dict[str, str]:
    """Write the deterministic policy, with its preprocessing and action scaling, for batches of any size.

    Args:
        agent: Whose policy it is.
        output: An .onnx file (extra `onnx`), or a .pt2 file for `torch.export.load`.
        member: Which agent of a team to export, by its name.
        action_mask: Whether a mask is among the inputs. Default: if the training environment gave one.
        overwrite: Replace an existing file.

    Returns:
        The inputs in their order, each with its dtype and shape.
    """
    path = check_output(output, (".onnx", ".pt2"), overwrite)
    (policy := policy_of(agent, member)).exportable()  # or it says why not
    if as_onnx := path.suffix.lower() == ".onnx":
        require_extra("onnxscript", "onnx", "ONNX")
    needs_mask = policy.actions.choices is not None and not (isinstance(policy, MemberPolicy) and policy.masks_itself)
    masked = agent.saw_action_masks and needs_mask if action_mask is None else action_mask
    policy = copy.deepcopy(policy).cpu().requires_grad_(False)
    module, examples = _Flat(policy, masked).eval(), _examples(policy, masked)
    arguments = tuple(map(torch.from_numpy, examples.values()))
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in arguments),)
    try:
        with quietly():
            program = torch.export.export(module, arguments, dynamic_shapes=shapes)
            if as_onnx:
                names: Any = {"input_names": list(examples), "output_names": _output_names(policy)}
                shapes = (tuple({0: "batch"} for _ in arguments),)
                converted: Any = torch.onnx.export(program, arguments, dynamic_shapes=shapes, verbose=False, **names)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Error(f"torch cannot export this policy's network: {cause:.300}") from error
    with replacing(path) as file, quietly():
        if as_onnx:
            file.write(converted.model_proto.SerializeToString())
        else:
            torch.export.save(program, file)
    return {name: f"{a.dtype} [{', '.join(['batch', *map(str, a.shape[1:])])}]" for name, a in examples.items()}
