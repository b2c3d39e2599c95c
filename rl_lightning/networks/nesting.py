"""Values of Dict and Tuple spaces, which the library holds as flat dictionaries whose keys are joined with "/"."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import spaces

from rl_lightning.errors import SettingError

LeafSpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
Path = tuple[str | int, ...]  # the keys that lead to an entry


def children(space: spaces.Space) -> dict[Any, spaces.Space]:
    """A Dict's spaces by key, or a Tuple's by position. Other spaces have none."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


def walk(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """The innermost spaces, in order."""
    if not children(space):
        yield path, space
    for key, child in children(space).items():
        yield from walk(child, (*path, key))


def key_of(path: Path) -> str:
    return "/".join(map(str, path))


def entry(value: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, value)


def nest(space: spaces.Space, leaf: Callable[[str, Any], Any], path: Path = ()) -> Any:
    """A value that is nested as the space is, from a function of each entry's key and space."""
    if not children(space):
        return leaf(key_of(path), space)
    entries = {key: nest(child, leaf, (*path, key)) for key, child in children(space).items()}
    return entries if isinstance(space, spaces.Dict) else tuple(entries.values())


def map_nested(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Apply a function to each entry of a nested value, along with the matching entries of `others`."""
    if isinstance(value, dict):
        return {key: map_nested(function, item, *[other[key] for other in others]) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_nested(function, *items) for items in zip(value, *others, strict=True))
    return function(value, *others)


def flatten(value: Any, path: Path = ()) -> dict[str, Any]:
    """The entries of a nested value by their joined keys."""
    if not isinstance(value, dict | tuple):
        return {key_of(path): value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flatten(item, (*path, name)).items()}


def unflatten(space: spaces.Space, entries: dict[str, Any]) -> Any:
    return nest(space, lambda key, _: entries[key])


def leaves_of(space: spaces.Space, kind: str, remedy: str = "") -> tuple[dict[str, Any], dict[str, Path]]:
    """By key, the innermost spaces and the paths to them. Errors call their values `kind`."""
    leaves, paths = {}, {}
    for path, leaf in walk(space):
        if not isinstance(leaf, LeafSpace):
            raise SettingError(
                f"{type(leaf).__name__} {kind}{f' (at key {key_of(path)!r})' if path else ''} are not supported. "
                f"Box, Discrete, MultiDiscrete and MultiBinary work, also inside Dict and Tuple{remedy}."
            )
        if key_of(path) in leaves:
            raise SettingError(f"Two entries of the {kind} would both be called {key_of(path)!r}. Rename one.")
        leaves[key_of(path)], paths[key_of(path)] = leaf, path
    return leaves, paths
