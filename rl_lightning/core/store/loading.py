"""From a checkpoint to an agent."""

import os
from typing import TYPE_CHECKING, Any

import torch

from rl_lightning import parts, settings
from rl_lightning.core.collect.environments import EnvFacts
from rl_lightning.core.collect.evaluation import require_same_spaces
from rl_lightning.core.collect.spaces import build_space
from rl_lightning.core.store import checkpoints
from rl_lightning.core.store.trust import foreign_name, require_trusted
from rl_lightning.errors import CheckpointError, SettingError, warn
from rl_lightning.state import State

if TYPE_CHECKING:
    from rl_lightning.core.bases.agent import Agent


def load(
    path: str | os.PathLike[str], *, device: str | torch.device = "cpu", trust: bool = False, **overrides: Any
) -> "Agent":
    """The agent in a checkpoint. It acts without an environment, and `Trainer.fit` goes on where the run stopped.

    Args:
        path: A checkpoint file.
        device: Where the networks go.
        trust: Allow the file to name code outside this package, torch and Gymnasium, which is imported and run.
        **overrides: Settings that replace saved ones, or that a file cannot hold, such as an `env` function.
    """
    return load_as(None, path, device, trust, overrides)


def load_as(cls: Any, path: Any, device: Any, trust: bool, overrides: dict[str, Any]) -> "Agent":
    """`load`, as the given class of agent or with `None` as the saved one."""
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise SettingError(
            f'The device {device!r} is not available ({str(error).splitlines()[0]:.80}). Use "cpu".'
        ) from None
    checkpoint = checkpoints.read(path)
    record = checkpoints.record_of(checkpoint)
    saved = {name: value for name, value in record["settings"].items() if name not in overrides}
    if cls is None and record["class_path"] is None:
        name = record["algorithm"]
        raise CheckpointError(f"{path} holds a {name}, which cannot be imported. Use {name}.load_from_checkpoint.")
    if not trust:
        named = {name: value for name, value in saved.items() if name != "init_from"}
        require_trusted(named if cls else {"class_path": record["class_path"], "init_args": named}, path)
    agent = restore(cls or parts.import_path(record["class_path"]), saved | overrides, checkpoint)
    agent.run.trusted = trust
    return agent.to(device)


def restore(cls: Any, chosen: dict[str, Any], checkpoint: State) -> "Agent":
    """An agent with these settings and the checkpoint's state. No environment is made, and `init_from` is not read."""
    record = checkpoints.record_of(checkpoint)
    given = {name: settings.Unsaved(name) if settings.is_unsaved(value) else value for name, value in chosen.items()}
    if chosen.get("init_from") not in (None, record["settings"].get("init_from")):
        raise SettingError("init_from starts a new run, and a checkpoint goes on with its own. Give only one of them.")
    agent = cls.__new__(cls)
    agent.__dict__["_saved_facts"] = saved_facts(record)
    agent.__dict__["saved_structure"] = record.get("structure", {})
    with torch.random.fork_rng(devices=[]):  # loading an agent in the middle of a run must not change that run
        agent.__init__(**given)
    agent.run.adopt(checkpoint)
    agent.load_state_dict(checkpoint["state_dict"])
    return agent


def saved_facts(record: dict[str, Any]) -> EnvFacts:
    """What the saved agent knew of its environment."""
    spaces = build_space(record["observation_space"]), build_space(record["action_space"])
    return EnvFacts(*spaces, record["time_limit"], record["frame_stack"], record.get("layout"))


def require_same_weights(ours: dict[str, Any], saved: dict[str, Any], source: str) -> None:
    """Refuse weights whose names or shapes differ from the agent's."""
    for name in [*ours, *saved]:
        shapes = [list(getattr(side[name], "shape", ())) if name in side else "absent" for side in (saved, ours)]
        if shapes[0] != shapes[1]:
            raise CheckpointError(
                f"The weights in {source} do not fit these settings: {name} is {shapes[0]} there and {shapes[1]} "
                "here. Keep the saved network and normalisation settings."
            )


def require_same_activation(ours: dict[str, Any], saved: dict[str, Any], source: str) -> None:
    """Refuse weights that have the right shapes, but would compute something else."""
    if ours.get("activation") != saved.get("activation", ours.get("activation")):
        raise CheckpointError(
            f"The weights in {source} were trained with the activation {saved['activation']}, not "
            f"{ours.get('activation')}. Leave activation out."
        )


def _read_start(path: Any) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"init_from must be the path of a checkpoint, not {path!r}.")
    return checkpoints.read(path)


def inherited_settings(given: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    """The settings of `init_from`'s policy that the user left at their defaults, unless they name foreign code."""
    saved = checkpoints.record_of(_read_start(given["init_from"]))["policy_settings"]
    usable = {name: value for name, value in saved.items() if name in known and not settings.is_unsaved(value)}
    left = {name: value for name, value in usable.items() if name not in given or given[name] == known[name][0].default}
    return {name: value for name, value in left.items() if not foreign_name(value)}


def start_from(agent: "Agent", path: Any) -> list[str]:
    """Copy the policy, and each other network that fits, from a checkpoint. Returns the names of those that did not."""
    checkpoint = _read_start(path)
    record, ours = checkpoints.record_of(checkpoint), agent.policy_settings()
    require_same_spaces(agent.policy, saved_facts(record), f"the one in {path}")
    require_same_activation(ours, record["policy_settings"], str(path))
    if ours.get("squash_output") != record["policy_settings"].get("squash_output", ours.get("squash_output")):
        warn(f"Only one of this policy and that in {path} passes its actions through tanh, so large actions differ.")
    weights, fresh = checkpoint["state_dict"], []
    for name, module in agent.named_children():
        if getattr(module, "from_own_file", False):  # such as the reward model that the new run names
            continue
        saved = {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}
        saved = agent.policy.adapt(saved) if module is agent.policy else saved
        try:
            require_same_weights(module.state_dict(), saved, str(path))
        except CheckpointError:
            if module is agent.policy:
                raise
            fresh.append(name)
        else:
            module.load_state_dict(saved)
    with torch.no_grad():
        for name, parameter in agent.named_parameters(recurse=False):
            if name in weights and weights[name].shape == parameter.shape:
                parameter.copy_(weights[name])
    return fresh
