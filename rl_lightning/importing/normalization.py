"""The statistics of a `VecNormalize`, which Stable-Baselines3 keeps in a pickle beside the model."""

import pickle
import re
from typing import Any

import numpy as np

from rl_lightning.errors import CheckpointError, SettingError
from rl_lightning.files import FilePath, Location, entries, locate, reason, shown
from rl_lightning.importing.saved_model import SavedModel
from rl_lightning.networks.moments import CLIP, EPSILON, Standardizer
from rl_lightning.networks.preprocessing import Pixels
from rl_lightning.settings import Settings

_SETTLED = 1e18  # a count of observations that later ones cannot outweigh
_LARGEST_OFFSET = 1e3
_CHOOSE = "Give its statistics with --normalization FILE --trust, or say that it had none with --normalization none."


class _Attributes:
    """Stands in for an object of a package that need not be installed."""

    def __init__(self, *args: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        absent = module.partition(".")[0] in ("stable_baselines3", "gym")
        return _Attributes if absent else super().find_class(module, name)


def find(model: SavedModel, given: FilePath | None) -> Location | None:
    """The file of the model's statistics. Acting without them would look fine and be wrong, so doubt is refused."""
    if given is not None:
        return None if str(given).lower() == "none" else locate(given)
    path, known = model.path, model.saw_normalized_observations
    if known is False:
        return None
    # As CheckpointCallback names it, and as the Zoo does.
    own = [path.with_name(re.sub(r"(\d+_steps)\.zip$", r"vecnormalize_\1.pkl", path.name))]
    own = [each for each in own if each != path and each.is_file()] or entries(path.with_suffix(""), "vecnormalize.pkl")
    near = [*entries(path.parent, "*[Nn]orm*.pkl"), *entries(path.parent, "*/vecnormalize.pkl")]
    if own or (known and len(near) == 1):
        return (own or near)[0]
    if known:
        raise SettingError(f"{shown(path)} was trained inside a VecNormalize. {_CHOOSE}")
    if near:
        raise SettingError(
            f"{shown(near[0])} lies beside {shown(path)}, which may have been trained with it. {_CHOOSE}"
        )
    return None


class Statistics:
    """What a saved `VecNormalize` holds."""

    def __init__(self, path: Location, trusted: bool) -> None:
        self.path = path
        if not trusted:
            raise CheckpointError(
                f"The model's normalisation statistics are in {shown(path)}, and reading a pickle can run any code. "
                "If you trust the file, pass trust=True (--trust on the command line)."
            )
        try:
            with path.open("rb") as file:
                self._saved = saved = _Unpickler(file).load()
            self.settings: Settings = {"normalize_rewards": bool(saved.norm_reward), "clip_obs": float(saved.clip_obs)}
            self.settings["normalize_observations"] = bool(saved.norm_obs)
        except Exception as error:  # unpickling can raise anything
            raise CheckpointError(f"Cannot read {shown(path)} as a VecNormalize: {reason(error):.200}.") from None
        self.notes = [f"The normalisation statistics come from {shown(path)}."]
        if saved.norm_reward and saved.clip_reward != CLIP:
            self.notes.append(f"clip_reward: {saved.clip_reward} has no counterpart. Rewards are clipped to ±{CLIP:g}.")

    def _assign(self, standardizer: Standardizer, moments: Any, what: str) -> None:
        shape = tuple(standardizer.mean.shape)
        if np.size(moments.mean) != np.prod(shape):
            raise SettingError(
                f"{shown(self.path)} has statistics of shape {np.shape(moments.mean)} for {what}, and the agent needs "
                f"{shape}. They may be another environment's. Normalised images, and frames that were stacked after "
                "they were normalised, cannot be imported."
            )
        variance = np.reshape(moments.var, shape) + (self._saved.epsilon - EPSILON)
        standardizer.assign(np.full(shape, moments.count), np.reshape(moments.mean, shape), variance)

    def put_into(self, agent: Any) -> None:
        saved, preprocess = self._saved, agent.policy.preprocess
        if saved.norm_reward:
            self._assign(agent.reward_scaler.returns, saved.ret_rms, "the returns")
        for key, step in zip(preprocess.keys, preprocess.steps, strict=True):
            if (standardizer := getattr(step, "standardizer", None)) is None:
                continue
            moments = saved.obs_rms.get(key) if isinstance(saved.obs_rms, dict) else saved.obs_rms
            space, ones = agent.policy.observations.leaves[key], np.ones(standardizer.mean.shape)
            if moments is not None:
                self._assign(standardizer, moments, what := f"the observations {key}".strip())
                offset = np.max(
                    np.abs(moments.mean) / np.sqrt(moments.var + saved.epsilon), where=moments.var > 0, initial=0
                )
                if offset > _LARGEST_OFFSET:
                    self.notes.append(
                        f"An entry of {what} lies {offset:.0g} standard deviations from 0. It is normalised in 32 bits "
                        "here and in 64 there, so the actions may differ by more than 1e-4."
                    )
            elif key and (isinstance(step, Pixels) or np.abs([space.low, space.high]).max() <= saved.clip_obs):
                standardizer.assign(_SETTLED * ones, 0 * ones, ones)
            else:
                raise SettingError(
                    f"{shown(self.path)} has no statistics for the observations {key}. This library would clip them "
                    f"to ±{saved.clip_obs:g}, and so act differently."
                )
