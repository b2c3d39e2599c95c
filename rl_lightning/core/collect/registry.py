"""Ids that Gymnasium does not know yet: those of packages that must be imported, and those of another process."""

import pickle
import re
from contextlib import suppress

import cloudpickle
import gymnasium as gym

from rl_lightning.errors import SettingError, require_extra

_HIGHWAY = "highway|merge|roundabout|parking|intersection|racetrack|exit|two-way|u-turn|lane-keeping|random-road"
# Packages that register ids when imported: a pattern for those ids, and the extra that installs the package.
_PACKAGES = {
    "ale_py": (r"ALE/|\w+NoFrameskip-", "atari"),
    "minigrid": (r"MiniGrid-|BabyAI-", "minigrid"),
    "gymnasium_robotics": (r"Fetch|Hand|AdroitHand|PointMaze|AntMaze|FrankaKitchen", "robotics"),
    "highway_env": (rf"({_HIGHWAY})(-\w+)*-v\d+$", "highway"),
    "popgym": (r"popgym-", "popgym"),
    "dm_control": (r"dm_control/", "dm-control"),
    "shimmy": (r"dm_control/", "dm-control"),
}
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
