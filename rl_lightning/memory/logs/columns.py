"""Which columns of a table hold what."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl_lightning.errors import SettingError, suggest

_PATTERNS = {  # the first that fits a name decides
    "episode": r"episode(_id|_index|_number)?",
    "step": r"step|time_?step",
    "reward": r"rewards?",
    "terminated": r"terminated|terminations|terminals",
    "truncated": r"truncated|truncations|timeouts",
    "action_probability": r"(action_)?prob(ability)?|propensity(_score)?",
    "": r"action_(mask|log_?prob).*",
    "next_observation": r"next_obs(?:ervations?)?(?:_|(?=\d)|$)(?P<entry>.*)",
    "observation": r"obs(?:ervations?)?(?:_|(?=\d)|$)(?P<entry>.*)",
    "action": r"actions?(?:_|(?=\d)|$)(?P<entry>.*)",
}
ROLES = tuple(filter(None, _PATTERNS))
_SEVERAL = ("observation", "next_observation", "action")


def plain(name: Any) -> str:
    """A name as it is compared: "Obs [0]" is obs_0."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def role_of(name: Any) -> tuple[str, str]:
    """What a standard name stands for, or "", and the name of its entry: obs_speed is ("observation", "speed")."""
    for role, pattern in _PATTERNS.items():
        if found := re.fullmatch(pattern, plain(name)):
            return role, found.groupdict().get("entry") or ""
    return "", ""


def lists_columns(mapping: Mapping[str, Any] | None, role: str) -> bool:
    """Whether `columns` names each column of a role, and so gives their order."""
    return any(role_of(key) == (role, "") and "*" not in str(value) for key, value in (mapping or {}).items())


def recognised(header: Sequence[str], mapping: Mapping[str, Any]) -> int:
    """How many of a row's cells name columns that would be read."""
    words = [word for pair in mapping.items() for side in pair for word in (side if isinstance(side, list) else [side])]
    return sum(bool(role_of(cell)[0] or plain(cell) in map(plain, words)) for cell in header if cell.strip())


class Columns:
    """For each role, the places of its columns in the header, by their entries' names."""

    def __init__(self, header: Sequence[Any], mapping: Mapping[str, Any], table: str) -> None:
        self.header, self._table = [str(name).strip() for name in header], table
        self.places: dict[str, dict[str, int]] = {role: {} for role in ROLES}
        self.single_steps = False  # whether each row is a whole episode
        self._claimed: set[int] = set()
        settled = {self._map(key, value) for key, value in mapping.items()}
        for place, name in enumerate(self.header):
            role, entry = role_of(name)
            if role and role not in settled and place not in self._claimed:
                self._take(role, entry, place)
        for role, found in self.places.items():
            if role not in settled and all(entry.isdecimal() for entry in found):  # obs_10 comes after obs_9
                self.places[role] = {entry: found[entry] for entry in sorted(found, key=int)}

    def _matching(self, name: Any) -> list[int]:
        exact = [place for place, each in enumerate(self.header) if each == str(name)]
        if "*" in str(name) and not exact:
            return [i for i, each in enumerate(self.header) if fnmatch.fnmatch(each.casefold(), str(name).casefold())]
        return exact or [place for place, each in enumerate(self.header) if plain(each) == plain(name) != ""]

    def _map(self, key: str, value: Any) -> str:
        """Take one entry of `columns`, which may be written either way round. Returns the role that it settles."""
        (role, entry), names = role_of(key), value if isinstance(value, list | tuple) else [value]
        if role and (value is None or (role == "terminated" and value is True)):
            self.single_steps |= value is True
            return role
        if role and all(map(self._matching, names)):
            for place in (place for name in names for place in self._matching(name)):
                own = role_of(self.header[place])
                name = own[1] if own[0] == role else plain(self.header[place])
                self._take(role, entry or (self.header[place] if name in self.places[role] else name), place)  # as CD4+
            return "" if entry else role
        if isinstance(value, str) and role_of(value)[0] and (places := self._matching(key)):
            (role, entry), several = role_of(value), role_of(value)[0] in _SEVERAL
            for place in places:
                self._take(role, entry or plain(self.header[place]), place)
            return "" if several else role
        if not role and not (isinstance(value, str) and role_of(value)[0]):
            raise SettingError(
                f"columns has {key!r}, which is none of {', '.join(ROLES)}.{suggest(key, ROLES)}", "columns"
            )
        lacking = str(next((name for name in names if not self._matching(name)), key) if role else key)
        raise SettingError(
            f"{self._table} has no column {lacking!r}.{suggest(lacking, self.header) or self._listed}", "columns"
        )

    def _take(self, role: str, entry: str, place: int) -> None:
        found = self.places[role]
        if entry in found or (found and role not in _SEVERAL):
            first, second = self.header[found.get(entry, next(iter(found.values())))], self.header[place]
            raise SettingError(
                f"{self._table} has both {first!r} and {second!r} for the {role}. "
                f"Rename one, or choose with columns={{{role}: NAME}}."
            )
        if place in self._claimed:
            raise SettingError(f"columns names {self.header[place]!r} twice, the second time as the {role}.", "columns")
        found[entry] = place
        self._claimed.add(place)

    @property
    def _listed(self) -> str:
        return f" Its columns are {', '.join(map(repr, filter(None, self.header))):.400}."

    def names(self, role: str) -> list[str]:
        """As the table spells them."""
        return [self.header[place] for place in self.places[role].values()]

    @property
    def unused(self) -> list[str]:
        return [name for place, name in enumerate(self.header) if name and place not in self._claimed]

    def require(self, role: str, usual: str, example: str) -> None:
        if not self.places[role]:
            raise SettingError(
                f"{self._table} has no {role}.{self._listed} Call it {usual}, or give columns={{{role}: {example}}}."
            )

    def require_log(self) -> None:
        """Refuse a header that lacks what learning needs, or that could be read in two ways."""
        self.require("action", "action or action_*", "NAME")
        table, places = self._table, self.places
        if "" in places["action"] and len(places["action"]) > 1:
            raise SettingError(
                f"{table} has the columns {', '.join(map(repr, self.names('action')))}, so its action is ambiguous. "
                "Choose with columns={action: NAME}."
            )
        vague = [name for name in self.unused if plain(name) in ("done", "dones", "terminal", "is_terminal")]
        if vague and not (places["terminated"] or self.single_steps):
            raise SettingError(
                f"{table}'s column {vague[0]!r} does not say how an episode ends. If nothing follows such an end, give "
                f"columns={{terminated: {vague[0]}}}. If it is only cut off, as by a time limit, give it as truncated."
            )
        if not (places["episode"] or places["terminated"] or places["truncated"] or self.single_steps):
            raise SettingError(
                f"{table} does not say where its episodes end.{self._listed} Give columns={{episode: NAME}}; "
                "or, if each row is a decision of its own, columns={terminated: true}."
            )
        now, then = places["observation"], places["next_observation"]
        if then and now.keys() == then.keys():
            places["next_observation"] = {entry: then[entry] for entry in now}
        elif then and (len(now) != len(then) or any(role_of(name)[0] for name in self.names("next_observation"))):
            raise SettingError(
                f"{table}'s next observation has the entries {list(then)}, and its observation {list(now)}. "
                "Make them agree, or give columns={next_observation: null}."
            )
