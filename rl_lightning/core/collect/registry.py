"""Names that Gymnasium does not know: import paths, and the ids of packages not yet imported or of another process."""

import inspect
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import cloudpickle
import gymnasium as gym

from rl_lightning import trust
from rl_lightning.errors import SettingError, require_extra

_HIGHWAY = "highway|merge|roundabout|parking|intersection|racetrack|exit|two-way|u-turn|lane-keeping|random-road"
# Packages that register ids when imported: a pattern for those ids, and the extra that installs the package.
_PACKAGES = {
    "ale_py": (r"ALE/|\w+NoFrameskip-", "atari"),
    "minigrid": (r"MiniGrid-|BabyAI-", "minigrid"),
    "gymnasium_robotics": (r"Fetch|Hand|AdroitHand|PointMaze|AntMaze|FrankaKitchen", "robotics"),
    "highway_env": (rf"({_HIGHWAY})(-\w+)*-v\d+$", "highway"),
    "lbforaging": (r"Foraging(-\w+)+-v\d+$", "foraging"),
    "popgym": (r"popgym-", "popgym"),
    "dm_control": (r"dm_control/", "dm-control"),
    "shimmy": (r"dm_control/", "dm-control"),
}
_TEAM_EXTRAS = {"mpe2": "mpe", "pettingzoo": "pettingzoo"}
_PETTINGZOO = re.compile(r"(mpe2|pettingzoo\.[a-z]+)\.[a-z]\w*_v\d+")
_carried: dict[str, bytes] = {}


def register(env_id: str) -> None:
    """Make an id known, if it belongs to a package that the library knows."""
    module, _, name = env_id.rpartition(":")
    if module == "envpool":  # which would import it, and then make Gymnasium's task of that name
        raise SettingError(f"For envpool's task, write envpool/{name}.", "env")
    if name in gym.registry:
        return
    if name.startswith("MinAtar/"):
        require_extra("minatar.gym", "minatar", name).register_envs()
    for package, (pattern, extra) in _PACKAGES.items():
        if not module and re.match(pattern, name):
            require_extra(package, extra, name)


def is_path(name: str) -> bool:
    """Whether the name is an import path, such as mpe2.simple_spread_v4, and not an id."""
    return re.fullmatch(r"\w+(\.\w+)+", name) is not None and name not in gym.registry


def names_foreign_code(name: str) -> bool:
    """Whether a checkpoint must be trusted before it may make an environment of this name."""
    return ":" in name or (is_path(name) and not _PETTINGZOO.fullmatch(name) and not trust.is_own(name))


def at_path(path: str) -> Callable[..., Any]:
    """What makes the environment: a class, a function, or the `parallel_env` of a PettingZoo module."""
    if _PETTINGZOO.fullmatch(path):  # so that a checkpoint may name it, as it may an id
        path = str(path)
    trust.require(path)
    if extra := _TEAM_EXTRAS.get(package := path.partition(".")[0]):
        require_extra(package, extra, path)
    try:
        parent = import_module(path.rpartition(".")[0])
    except ImportError as error:
        raise SettingError(f"{path!r} is no id, so it was read as a class_path. That failed: {error}.", "env") from None
    is_module = hasattr(parent, "__path__") and find_spec(path) is not None
    found = import_module(path) if is_module else trust.import_path(path)
    found = getattr(found, "parallel_env", found) if inspect.ismodule(found) else found
    if not callable(found):
        raise SettingError(f"{path} must be a class, a function, or a module that has a parallel_env.", "env")
    return found


def pack() -> dict[str, bytes]:
    """This process's registrations, for one that is spawned and so has none of those that were made at run time."""
    packed = dict(_carried)
    for name, spec in gym.registry.items():
        with suppress(Exception):  # one that cannot be pickled need not be the one that is used
            packed[name] = cloudpickle.dumps(spec)
    return packed


def receive(packed: dict[str, bytes], used: object) -> None:
    """Take another process's registrations. That of the id which is `used` replaces any other of its name."""
    _carried.update({name: spec for name, spec in packed.items() if name not in gym.registry})
    if isinstance(used, str) and used in packed and used in gym.registry:
        gym.registry[used] = pickle.loads(packed[used])


def unpack() -> bool:
    """Register what was received, and say whether there was any. It waits until now, since it imports their code."""
    waiting = bool(_carried)
    while _carried:
        name, spec = _carried.popitem()
        with suppress(ImportError, AttributeError):
            gym.registry.setdefault(name, pickle.loads(spec))
    return waiting
