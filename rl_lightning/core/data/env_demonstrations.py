"""Demonstrations that come with an environment, which `demonstrations="env"` names."""

import inspect

import numpy as np

from rl_lightning.batch import Batch, map_leaves
from rl_lightning.core.collect import EnvSource
from rl_lightning.errors import SettingError
from rl_lightning.memory import Demonstrations

_FIELDS = ("observation", "action", "next_observation", "terminated", "truncated")


def read(choice: str, source: EnvSource) -> Demonstrations:
    """For "env:val,name=value", what `env.unwrapped.demonstrations("val", name="value")` gives."""
    words = [word.strip() for word in choice.partition(":")[2].split(",") if word.strip()]
    args, kwargs = [word for word in words if "=" not in word], dict(w.split("=", 1) for w in words if "=" in w)
    with source.sample() as env:
        offer = getattr(env.unwrapped, "demonstrations", None)
        if not callable(offer):
            raise SettingError(
                f"{type(env.unwrapped).__name__} has no demonstrations of its own. Give a file as demonstrations, "
                "or an expert to record them from."
            )
        try:
            inspect.signature(offer).bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(inspect.signature(offer).parameters) or "no arguments"
            raise SettingError(f"{choice!r}: {error}. The environment's demonstrations take {names}.") from None
        rows = offer(*args, **kwargs)
    if missing := [name for name in _FIELDS if name not in rows]:
        raise SettingError(f"The environment's demonstrations lack {' and '.join(missing)}.")
    if not len(rows["action"]):
        raise SettingError(f"{choice!r} selects no demonstrations.")
    return episodes_of(Batch(rows).map(np.asarray))


def episodes_of(rows: Batch) -> Demonstrations:
    """From transitions, episode after episode. The last row ends one too."""
    last = np.union1d((rows.terminated | rows.truncated).nonzero()[0], [len(rows.terminated) - 1])
    both = rows.observation, rows.next_observation
    observation = map_leaves(lambda seen, following: np.insert(seen, last + 1, following[last], axis=0), *both)
    outcomes = {"reward": rows.get("reward"), "terminated": rows.terminated[last]}
    return Demonstrations(observation=observation, action=rows.action, length=np.diff(last, prepend=-1), **outcomes)
