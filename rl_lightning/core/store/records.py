"""An agent's record in a checkpoint: how it is written, and whether it fits the agent that takes it up."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from torch import Tensor, nn

from rl_lightning import parts
from rl_lightning.core.collect import EnvFacts, require_same_spaces
from rl_lightning.core.collect.spaces import build_space, describe_space
from rl_lightning.core.store import checkpoints
from rl_lightning.errors import CheckpointError, SettingError, TrainingError
from rl_lightning.networks import Policy
from rl_lightning.settings import Settings
from rl_lightning.state import State


class Recorded(Protocol):
    """What a record tells of an agent."""

    facts: EnvFacts
    policy: Policy
    finds_channels: bool

    def policy_settings(self) -> Settings: ...
    def structure(self) -> State: ...
    def state_dict(self) -> State: ...
    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, nn.Parameter]]: ...
    def named_children(self) -> Iterator[tuple[str, nn.Module]]: ...


def require_finite(agent: Recorded, step: int) -> None:
    """Refuse to replace a sound checkpoint by a broken one."""
    for name, weight in agent.named_parameters():
        if not weight.isfinite().all():
            raise TrainingError(f"The weight {name} is not finite at step {step}; nothing is saved.")


def save(checkpoint: State, agent: Recorded, settings: Settings, run: State) -> None:
    """Add to Lightning's checkpoint what builds the agent again, and the state of its run."""
    if "optimizer_states" in checkpoint:
        checkpoint["optimizer_states"] = checkpoints.encode(checkpoint["optimizer_states"])  # a rate may be NumPy's
    # Weight averaging puts its copy's state there, whose counters and statistics are those of the run's start.
    current = checkpoint.get("current_model_state", {})
    checkpoint["state_dict"].update({name: current[name] for name in current if name.endswith("_extra_state")})
    if current and run["training"]:
        run["training"]["averaged"] = True
    try:
        class_path = parts.path_of(type(agent))
    except parts.NotStorable:
        class_path = None
    record = {"format_version": checkpoints.FORMAT_VERSION, "algorithm": type(agent).__name__, "class_path": class_path}
    built: State = {"settings": settings, "policy_settings": agent.policy_settings(), "structure": agent.structure()}
    built["finds_channels"] = agent.finds_channels
    spaces = {name: describe_space(getattr(agent.facts, name)) for name in ("observation_space", "action_space")}
    checkpoint[checkpoints.KEY] = checkpoints.encode(record | built | vars(agent.facts) | spaces | run)


def adopt(checkpoint: State, agent: Recorded) -> State:
    """The record in a checkpoint, once that is known to fit the agent."""
    record = checkpoints.record_of(checkpoint)
    if record["algorithm"] not in [base.__name__ for base in type(agent).__mro__]:
        raise CheckpointError(
            f"The checkpoint holds a {record['algorithm']}, not a {type(agent).__name__}. "
            "To start another algorithm from its weights, use init_from."
        )
    try:
        require_same_spaces(agent.policy, saved_facts(record), "the checkpoint")
    except SettingError as error:
        raise CheckpointError(str(error)) from None
    require_same_weights(agent.state_dict(), checkpoint["state_dict"], "the checkpoint")
    require_same_activation(agent.policy_settings(), record["policy_settings"], "the checkpoint")
    return record


def saved_facts(record: State) -> EnvFacts:
    spaces = build_space(record["observation_space"]), build_space(record["action_space"])
    return EnvFacts(
        *spaces,
        record["time_limit"],
        record["frame_stack"],
        record.get("layout"),
        inferred=record.get("inferred", False),
    )


def require_same_weights(ours: Mapping[str, Tensor], saved: Mapping[str, Tensor], source: str) -> None:
    """Refuse weights whose names or shapes differ from the agent's."""
    for name in [*ours, *saved]:
        shapes = [list(getattr(side[name], "shape", ())) if name in side else "absent" for side in (saved, ours)]
        if shapes[0] != shapes[1]:
            raise CheckpointError(
                f"The weights in {source} do not fit these settings: {name} is {shapes[0]} there and {shapes[1]} "
                "here. Keep the saved network and normalisation settings."
            )


def require_same_activation(ours: Settings, saved: Settings, source: str) -> None:
    """Refuse weights that have the right shapes, but would compute something else."""
    if ours.get("activation") != saved.get("activation", ours.get("activation")):
        raise CheckpointError(
            f"The weights in {source} were trained with the activation {saved['activation']}, not "
            f"{ours.get('activation')}. Leave activation out."
        )
