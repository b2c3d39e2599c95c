"""What `env_call`, `set_env_attr` and `get_env_attr` ask of an environment."""

from typing import Any, Literal, NamedTuple

import gymnasium as gym

from rl_lightning.core.collect.reading import copied
from rl_lightning.envs.wrappers import name_of, owner_of
from rl_lightning.errors import SettingError, suggest


class Command(NamedTuple):
    """A call of a method, or the setting or reading of an attribute. `number` is its place in the run's order."""

    kind: Literal["call", "set", "get"]
    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    number: int = 0

    def apply(self, env: gym.Env | gym.vector.VectorEnv) -> Any:
        """Carry it out on the outermost wrapper that holds the name."""
        owner = owner_of(env, self.name)
        if owner is None:
            raise self.unknown(name_of(env), dir(env.unwrapped))
        if self.kind == "set":
            return setattr(owner, self.name, copied(self.args[0]))
        found = getattr(owner, self.name)
        if self.kind == "call" and not callable(found):
            raise SettingError(f"{self.name} is no method of {name_of(env)}. Read it with get_env_attr.")
        return copied(found(*copied(self.args), **copied(self.kwargs)) if self.kind == "call" else found)

    def unknown(self, env: str, known: list[str]) -> SettingError:
        wanted = "method" if self.kind == "call" else "attribute"
        return SettingError(
            f"Neither {env} nor a wrapper of it has the {wanted} {self.name}.{suggest(self.name, known)}"
        )
