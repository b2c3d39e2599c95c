"""From arrays with a row for each step to episodes, without losing or misreading a row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rl_lightning.batch import map_leaves, named_leaves
from rl_lightning.errors import SettingError, suggest
from rl_lightning.memory.logs.columns import ROLES, role_of
from rl_lightning.state import State

_UNEVEN = 1.5  # the longest time between two rows over the shortest
_ROWS_AT_ONCE = 2**16
IMITATION = {"obs", "acts", "indices", "terminal"}  # the arrays of that package's files


class _Rows:
    """The fields of steps, which it takes over so that none is held twice."""

    def __init__(self, fields: State, name: str, row_of: Callable[[int], int]) -> None:
        self.fields, self.name, self._row_of = fields, name, row_of
        self._order: np.ndarray | None = None
        self.notes: list[str] = []

    def row(self, step: Any) -> int:
        return self._row_of(int(step if self._order is None else self._order[step]))

    def refuse(self, step: Any, problem: str) -> SettingError:
        return SettingError(f"{self.name}, row {self.row(step)}: {problem}")

    def reorder(self, order: np.ndarray, note: str) -> None:
        for name in self.fields:
            self.fields[name] = map_leaves(lambda array: array[order], self.fields[name])
        self._order = order if self._order is None else self._order[order]
        self.notes.append(note)

    def group(self) -> np.ndarray:
        """Bring each episode's rows together. Returns whether each row is its episode's last."""
        keys = self.fields.pop("episode")
        last = np.append(keys[1:] != keys[:-1], True)
        ended = np.sort(keys[last])
        if not (ended[1:] == ended[:-1]).any():
            return last
        import pandas as pd  # which is slow to import

        del ended
        keys = pd.factorize(keys)[0]  # in the order in which they first appear
        sizes, order = np.bincount(keys), np.argsort(keys, kind="stable")
        del keys
        self.reorder(order, "The rows of different episodes were mixed, and have been brought together.")
        last[:] = False
        last[sizes.cumsum() - 1] = True
        return last

    def sort_by(self, name: str, last: np.ndarray) -> None:
        if ((np.diff(self.fields[name]) < 0) & ~last[:-1]).any():
            order = np.lexsort((self.fields[name], last.cumsum() - last))
            self.reorder(order, f"The rows of an episode have been put in the order of their {name}s.")

    def require_all_steps(self, last: np.ndarray) -> None:
        step = self.fields.pop("step")
        gaps, within = np.diff(step), ~last[:-1]
        usual = gaps.min(initial=np.inf, where=within & (gaps > 0))
        if (wrong := within & (gaps != usual)).any():
            at = wrong.argmax()
            raise self.refuse(
                at + 1,
                f"step {step[at + 1]:.0f} follows step {step[at]:.0f} of its episode. Add or remove rows, or begin "
                "a new episode here. If the column does not count an episode's steps, give columns={step: null}.",
            )

    def check_times(self, last: np.ndarray) -> None:
        """Unlike numbers, times may rightly be equal or uneven. A row that repeats the one above is refused."""
        gaps, within = np.diff(self.fields.pop("time")), ~last[:-1]
        if (back := within & (gaps < 0)).any():
            raise self.refuse(
                back.argmax() + 1, "its time lies before that of the row above. Sort the rows, oldest first."
            )
        (tied,) = (within & (gaps == 0)).nonzero()
        repeated = tied
        for array in (each for name in ("observation", "action") for each in named_leaves(self.fields[name]).values()):
            repeated = repeated[(array[repeated] == array[repeated + 1]).all(tuple(range(1, array.ndim)))]
        if len(repeated):
            raise self.refuse(
                repeated[0] + 1,
                f"it has the time, observation and action of row {self.row(repeated[0])}. Remove the repeated rows. If "
                "they are real steps, sort the rows, oldest first, and give columns={step: null}.",
            )
        if len(tied):
            self.notes.append(f"{len(tied):,} row(s) have the time of another in their episode, and keep their order.")
        if gaps.max(initial=0, where=within) > _UNEVEN * gaps.min(initial=np.inf, where=within & (gaps > 0)):
            self.notes.append("The times between rows are uneven, so rows may be missing. Each row counts as one step.")

    def require_continuity(self, last: np.ndarray) -> None:
        now, then = (named_leaves(self.fields[name]) for name in ("observation", "next_observation"))
        for key, start in ((key, start) for key in now for start in range(0, len(last) - 1, _ROWS_AT_ONCE)):
            following = now[key][start + 1 : start + 1 + _ROWS_AT_ONCE]
            rows = slice(start, start + len(following))
            same = np.isclose(then[key][rows], following, 1e-4, 1e-6).reshape(len(following), -1).all(1)
            if not (sound := same | last[rows]).all():
                at = start + sound.argmin()
                raise self.refuse(
                    at,
                    f"the next observation is not the observation of row {self.row(at + 1)}, so there is a gap. Add "
                    "the missing steps; or mark this row as truncated, and begin a new episode after it.",
                )


def as_episodes(fields: State, name: str, row_of: Callable[[int], int]) -> State:
    """The arguments of `Demonstrations`, from fields that are named as `ROLES` are. `row_of` is for errors."""
    rows, steps = _Rows(fields, name, row_of), len(next(iter(named_leaves(fields["action"]).values())))

    def flagged() -> np.ndarray:
        return fields.get("terminated", np.zeros(steps, bool)) | fields.get("truncated", False)

    if numbered := "episode" in fields:
        last = rows.group()
        for order in fields.keys() & {"step", "time"}:
            rows.sort_by(order, last)
    else:
        last = np.append(flagged()[:-1], True)
    if numbered and (early := flagged() & ~last).any():
        raise rows.refuse(
            early.argmax(),
            f"the episode ends here, and goes on in row {rows.row(early.argmax() + 1)}. Mark only its last row, or "
            "give each episode a number of its own. With columns={episode: null}, the marks alone end episodes.",
        )
    if "step" in fields:
        rows.require_all_steps(last)
    if "time" in fields:
        rows.check_times(last)
    (ends,) = last.nonzero()
    if unmarked := int((~flagged()[ends]).sum()):
        rows.notes.append(f"{unmarked:,} episode(s) end without terminated or truncated, and count as truncated.")
    terminated = fields["terminated"][ends] if "terminated" in fields else np.zeros(len(ends), bool)
    joined = {"length": np.diff(ends, prepend=-1), "terminated": terminated, "origin": f"{name}, row {rows.row(0)}"}
    if "next_observation" in fields:
        rows.require_continuity(last)
    elif cut := int((~terminated).sum()):
        joined["last_observed"] = terminated
        rows.notes.append(
            f"The last row of {cut:,} truncated episode(s) has no next observation. It counts for cloning and in "
            "returns, but no value is learned from it."
        )
    final = map_leaves(lambda array: array[ends], fields.pop("next_observation", fields["observation"]))
    observation = map_leaves(lambda seen, then: np.insert(seen, ends + 1, then, 0), fields.pop("observation"), final)
    kept = {name: fields[name] for name in ("action", "reward", "action_probability") if name in fields}
    return joined | kept | {"observation": observation, "notes": rows.notes}


def from_arrays(arrays: Mapping[str, Any]) -> State:
    """`as_episodes` for arrays of one length, under the names of a table's columns or their plurals."""
    fields: State = {}
    for name, value in arrays.items():
        role, entry = role_of(name)
        if not role or entry or role in fields:
            raise SettingError(
                f"Steps have no field {name!r}. They have one each of {', '.join(ROLES)}.{suggest(name, ROLES)}"
            )
        if value is not None:
            fields[role] = map_leaves(np.asarray, dict(value) if isinstance(value, Mapping) else value)
    if missing := [name for name in ("observation", "action") if name not in fields]:
        raise SettingError(f"The steps lack {' and '.join(missing)}.")
    if not fields.keys() & {"episode", "terminated", "truncated"}:
        raise SettingError("The steps lack length, episode, terminated and truncated. One must say where episodes end.")
    sizes = {role: [*x.shape, 0][0] for role, field in fields.items() for x in named_leaves(field).values()}
    if len(set(sizes.values())) > 1 or not sizes["action"]:
        raise SettingError(f"Each field needs one row for each step, and they have {sizes}.")
    for role in fields.keys() - {"observation", "next_observation", "action"}:
        if fields[role].size != sizes[role]:
            raise SettingError(f"{role} needs one entry for each step, and has shape {fields[role].shape}.")
        fields[role] = fields[role].ravel()
    for role in fields.keys() - {"episode"}:
        for array in named_leaves(fields[role]).values():
            _require_numbers(role, array)
    if (
        "next_observation" in fields
        and len({str(map_leaves(np.shape, fields[x])) for x in ("observation", "next_observation")}) > 1
    ):
        raise SettingError("next_observation must have the shape of observation.")
    fields |= {role: fields[role].astype(bool) for role in ("terminated", "truncated") if role in fields}
    fields |= {"step": fields["step"].astype(np.float64)} if "step" in fields else {}
    return as_episodes(fields, "The arrays", int)


def _require_numbers(role: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "biuf":
        raise SettingError(f"{role} must hold numbers, not {array.dtype}. Actions that are words need a DataFrame.")
    is_flag = role in ("terminated", "truncated")
    sound = (array == 0) | (array == 1) if is_flag else np.isfinite(array).reshape(len(array), -1).all(1)
    if not sound.all():
        wanted = "true or false" if is_flag else "finite numbers"
        raise SettingError(
            f"The arrays, row {sound.argmin()}: {role} needs {wanted}, not {array[sound.argmin()]!s:.60}."
        )


def from_imitation(arrays: Mapping[str, np.ndarray]) -> State:
    """That package's `terminal` is true at a time limit too. Episodes that share the greatest length met one."""
    length = np.diff([0, *arrays["indices"].ravel(), len(arrays["acts"])])
    if arrays["terminal"].shape != length.shape:
        raise SettingError(f"terminal has shape {arrays['terminal'].shape}, and there are {len(length)} episodes.")
    longest = length == length.max()
    cut = arrays["terminal"].astype(bool) & longest & (longest.sum() > 1) & (length.max() > 1)
    note = f"The file marks no time limit. Its {cut.sum():,} episodes of {length.max():,} steps count as truncated."
    fields = {"observation": arrays["obs"], "action": arrays["acts"], "reward": arrays.get("rews"), "length": length}
    return fields | {"terminated": arrays["terminal"].astype(bool) & ~cut, "notes": [note] * bool(cut.any())}
