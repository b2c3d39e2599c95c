"""The replay memory in a checkpoint, as demonstrations."""

import numpy as np

from rl_lightning.batch import Batch, named_leaves
from rl_lightning.core.collect import EnvFacts
from rl_lightning.core.data.env_demonstrations import episodes_of
from rl_lightning.core.store import checkpoints, records
from rl_lightning.errors import SettingError
from rl_lightning.files import FilePath
from rl_lightning.memory import Demonstrations, Memory
from rl_lightning.networks import nesting
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.observations import Observations
from rl_lightning.state import State


def read(path: FilePath) -> Demonstrations:
    """The steps of every rank and environment. An episode that was still running counts as truncated."""
    record = checkpoints.record_of(checkpoints.read(path))
    saved = [rank["parts"].get("memory") for rank in (record["training"] or {}).get("ranks", ())]
    if not (saved := [each for each in saved if each and each.get("count") and "fields" in each]):
        raise SettingError(
            f"{path} holds no replay memory. Give the last.ckpt of an agent with replay.", "demonstrations"
        )
    facts = records.saved_facts(record)
    steps = Batch.join([column for state in saved for column in _columns(state, facts)])
    actions = actions_of(facts.action_space)
    action = nesting.flatten(actions.to_env(steps.action))
    log = episodes_of(Batch(steps, action=action.get("", action), reward=steps.get("env_reward", steps.reward)))
    if "action_mask" in steps:
        after = log.length.cumsum()
        masks = np.insert(steps.action_mask, after, steps.next_action_mask[after - 1], 0)
        log.action_mask = masks[:, actions.maskable.exists]
    log.spaces = facts.observation_space, facts.action_space
    return log


def _columns(state: State, facts: EnvFacts) -> list[Batch]:
    (memory := Memory()).load_state_dict(state)
    steps, leaves = memory.latest(memory.rows), Observations(facts.observation_space).leaves
    for name in ("observation", "next_observation"):  # of a window, the newest frame
        frames = {k: x[:, -1] if x.ndim > len(leaves[k].shape) + 1 else x for k, x in named_leaves(steps[name]).items()}
        steps[name] = frames.get("", frames)
    valid, owner = steps.pop("valid", True), np.arange(len(steps.reward)) % memory.n_envs
    columns = [column for env in range(memory.n_envs) if len((column := steps.take(valid & (owner == env))).reward)]
    for column in columns:
        column.truncated[-1] = True
    return columns
