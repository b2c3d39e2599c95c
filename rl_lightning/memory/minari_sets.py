"""Episodes to and from local Minari data sets."""

import os
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning.batch import Batch, batch_size, named_leaves
from rl_lightning.errors import SettingError, require_extra, warn
from rl_lightning.files import reason
from rl_lightning.networks import nesting
from rl_lightning.networks.observations import Observations

PREFIX = "minari:"


def _minari() -> ModuleType:
    require_extra("h5py", "minari", "A Minari data set")
    return require_extra("minari", "minari", "A Minari data set")


def read(dataset_id: str) -> tuple[list[Batch], tuple[gym.Space, gym.Space]]:
    """The episodes of a data set, and its spaces of observations and of actions. Nothing is downloaded."""
    minari = _minari()
    try:
        if not minari.storage.get_dataset_path(dataset_id).is_dir():
            hint = "See `minari list local` and `minari download`."
            raise SettingError(f"There is no local Minari data set {dataset_id}. {hint}")
        os.listdir(minari.storage.get_dataset_path(dataset_id) / "data")  # Minari takes what it may not see for absent
        dataset = minari.load_dataset(dataset_id, download=False)
        return list(_episodes(dataset, dataset_id)), (dataset.observation_space, dataset.action_space)
    except SettingError:
        raise
    except (OSError, MemoryError, ValueError, KeyError, RuntimeError, AssertionError) as error:
        raise SettingError(f"Cannot read the Minari data set {dataset_id}: {reason(error)}.") from error


def _episodes(dataset: Any, dataset_id: str) -> Iterator[Batch]:
    leaves = dict(nesting.walk(dataset.observation_space))
    kept = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, nesting.LeafSpace)}
    if not kept:
        raise SettingError(f"The observations of {dataset_id}, {dataset.observation_space}, hold no numbers.")
    if dropped := [nesting.key_of(path) for path in leaves if path not in kept]:
        warn(f"Reading {dataset_id} without the observation's {' and '.join(dropped)}, which holds no numbers.")
    converters = {path: Observations(leaf).convert for path, leaf in kept.items()}
    for each in dataset.iterate_episodes():
        infos = each.infos or {}
        success, mask = infos.get("is_success", infos.get("success")), infos.get("action_mask")
        seen = {nesting.key_of(path): to(nesting.entry(each.observations, path)) for path, to in converters.items()}
        action = nesting.flatten(each.actions)
        yield Batch(
            observation=seen.get("", seen),
            action=action.get("", action),
            reward=each.rewards,
            terminated=each.terminations[-1],
            success=None if success is None else success[-1],
            action_mask=mask if isinstance(mask, np.ndarray) and len(mask) == len(each) + 1 else None,
        )


def check_new(dataset_id: str) -> None:
    """Refuse an id that Minari would not accept, or that is taken."""
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise SettingError(f"A Minari id looks like fetch/expert-v0, not {dataset_id!r}.") from None
    if minari.storage.get_dataset_path(dataset_id).exists():
        raise SettingError(f"The Minari data set {dataset_id} exists. Raise its version, or use `minari delete`.")


def write(episodes: Sequence[Batch], dataset_id: str, env: str | gym.Env | gym.vector.VectorEnv) -> None:
    check_new(dataset_id)
    minari, env = _minari(), gym.make(env) if isinstance(env, str) else env
    observations, buffer, buffers = Observations(env.observation_space), minari.data_collector.EpisodeBuffer, []
    for each in episodes:
        last = np.arange(batch_size(each.action)) == batch_size(each.action) - 1
        infos = {"action_mask": each.action_mask.astype(np.int8)} if "action_mask" in each else {}
        if "success" in each:
            infos["is_success"] = np.append(False, last & each.success)
        actions = nesting.unflatten(env.action_space, named_leaves(each.action))
        steps = {"actions": actions, "rewards": each.get("reward", np.zeros(len(last))), "infos": infos}
        steps |= {"terminations": last & each.terminated, "truncations": last & ~each.terminated}
        buffers.append(buffer(observations=observations.restore(each.observation), **steps))
    try:
        spec = env.spec if env.spec and env.spec.to_json() else None
    except (AttributeError, TypeError, ValueError):  # Minari keeps a specification only if JSON can hold it
        spec = None
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with warnings.catch_warnings(action="ignore"):  # about the author and other optional metadata
        minari.create_dataset_from_buffers(dataset_id, buffers, env=spec and env, jpeg_encoding=False, **spaces)
