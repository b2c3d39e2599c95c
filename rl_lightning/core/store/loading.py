"""From a checkpoint to an agent: the saved one with `load`, or a new one with `init_from`."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import torch
from gymnasium import spaces
from torch import nn

from rl_lightning import settings, trust
from rl_lightning.core.collect import EnvFacts, require_same_spaces
from rl_lightning.core.collect.spaces import lies_within
from rl_lightning.core.store import checkpoints
from rl_lightning.core.store.records import Recorded, require_same_activation, require_same_weights, saved_facts
from rl_lightning.errors import CheckpointError, SettingError, printable, warn
from rl_lightning.files import FilePath
from rl_lightning.memory.logs.kinds import ACTION_NAMES
from rl_lightning.settings import Settings
from rl_lightning.state import State

_NEARLY_ALL = 0.95


def load(
    path: FilePath, device: str | torch.device, trusted: bool, overrides: Settings, cls: type | None = None
) -> nn.Module:
    """The agent in a checkpoint, as `cls` or else as the saved class."""
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise SettingError(f'The device {device!r} is not available ({cause:.80}). Use "cpu".') from None
    checkpoint = checkpoints.read(path)
    record = checkpoints.record_of(checkpoint)
    if cls is None and record["class_path"] is None:
        name = record["algorithm"]
        raise CheckpointError(f"{path} holds a {name}, which cannot be imported. Use {name}.load_from_checkpoint.")
    kept = {name: value for name, value in record["settings"].items() if name not in overrides}
    saved = record["class_path"], kept
    class_path, chosen = saved if trusted else trust.mark(saved, str(path))
    _note_shadowed(record["settings"], overrides)
    restore = getattr(cls or trust.import_path(class_path), "restore_agent", None)
    if restore is None:
        raise CheckpointError(f"{path} names {class_path} as its algorithm, and that is no Agent.")
    return restore(checkpoint, chosen | overrides, trusted).to(device)


def _note_shadowed(saved: Settings, overrides: Settings) -> None:
    given, laid_over = overrides.get("env_kwargs"), saved.get("eval_env_kwargs") or {}
    if isinstance(given, dict) and "eval_env_kwargs" not in overrides and saved.get("eval_env") is None:
        before = saved.get("env_kwargs") or {}
        if keys := [key for key in given if key in laid_over and str(given[key]) != str(before.get(key))]:
            warn(f"Evaluation keeps {', '.join(keys)} of the saved eval_env_kwargs. To change that too, give those.")


def _read_start(path: str) -> State:
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"init_from must be the path of a checkpoint, not {path!r}.", "init_from")
    return checkpoints.read(path)


def finds_channels(path: str) -> bool:
    """Whether the convolutions of `init_from`'s policy looked for a grid's channels."""
    return checkpoints.record_of(_read_start(path))["finds_channels"]


def note_numbering(facts: EnvFacts) -> None:
    """For a log's policy that meets an environment, which cannot tell whether it numbers the words alike."""
    if facts.inferred and (names := (facts.layout or {}).get(ACTION_NAMES)):
        warn(
            f"The agent's actions from 0 up are {printable(', '.join(names)):.300}. If the environment numbers them "
            "otherwise, train from the log with action_names in its order."
        )


def with_logged_actions(facts: EnvFacts, path: str) -> EnvFacts:
    """The spaces of a run that starts from a policy of a log, whose weights fit only the log's actions."""
    saved = saved_facts(checkpoints.record_of(_read_start(path)))
    own, logged = facts.action_space, saved.action_space
    if not saved.inferred:
        return facts
    if facts.inferred:  # another log, which is read into the same spaces
        return saved
    if ACTION_NAMES not in (facts.layout or {}):
        note_numbering(saved)
    if own == logged or not lies_within(logged, own):
        return facts
    boxes = isinstance(own, spaces.Box) and isinstance(logged, spaces.Box)
    if not (boxes and (logged.high - logged.low >= _NEARLY_ALL * (own.high - own.low)).all()):  # type: ignore[attr-defined]
        warn(f"The run keeps to the logged actions, {logged}. For all of {own}, give env when you train from the log.")
    return replace(facts, action_space=logged, inferred=True)


def structure_of(path: str) -> State:
    """What `Agent.structure` gave for `init_from`'s agent."""
    return checkpoints.record_of(_read_start(path)).get("structure", {})


def inherited_settings(given: Settings, names: Collection[str]) -> Settings:
    """Those settings of `init_from`'s policy that are among the names, and that the user did not give."""
    path, inherited = given["init_from"], {}
    for name, value in checkpoints.record_of(_read_start(path))["policy_settings"].items():
        if name in names and given.get(name) is None and not settings.is_unsaved(value):
            with suppress(CheckpointError):  # the user's own network is not imported on the file's word
                marked = trust.mark(value, str(path))
                trust.require(marked if "." in str(marked) else None)
                inherited[name] = marked
    return inherited


def start_from(agent: Recorded, path: str) -> list[str]:
    """Copy the policy, and each other network that fits, from a checkpoint. Returns the names of those that did not."""
    checkpoint = _read_start(path)
    record, ours = checkpoints.record_of(checkpoint), agent.policy_settings()
    require_same_spaces(agent.policy, saved_facts(record), f"the one in {path}")
    require_same_activation(ours, record["policy_settings"], str(path))
    if ours.get("squash_output") != record["policy_settings"].get("squash_output", ours.get("squash_output")):
        warn(f"Only one of this policy and that in {path} passes its actions through tanh, so large actions differ.")
    weights, fresh = dict(checkpoint["state_dict"]), []
    learned = record.get("structure", {})
    for name in () if "reward_scale" in agent.structure() else learned.get("value_weights", ()):
        weights[name] = weights[name] / learned["reward_scale"]  # so that values are in the environment's units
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
