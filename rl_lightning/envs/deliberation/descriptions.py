"""Reads a decision problem from a mapping or a YAML file. A mistake is refused with its place."""

import graphlib
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rl_lightning import trust, yaml_files
from rl_lightning.envs.deliberation.decision import Decision, Option, Test, Unknown
from rl_lightning.envs.deliberation.inference import MOST_STATES, Table
from rl_lightning.errors import SettingError, suggest, warn
from rl_lightning.files import FilePath, locate, shown

FORMAT_VERSION = 1
MOST_ENTRIES = 500  # unknowns, tests, decisions, or outcomes of one test; also all tests' repeats together
_MOST_COMPARED = 20  # names in a row that is searched for slips
EXAMPLES = {file.stem: file for file in sorted(Path(__file__).with_name("examples").glob("*.yaml"))}
Description = FilePath | Mapping[str, Any]


class _Place:
    """A value of the description, and where it stands."""

    def __init__(self, value: Any, source: str = "", node: yaml.Node | None = None, path: str = "", line: int = 0):
        self.value, self.source, self.node, self.path, self.line = value, source, node, path, line

    def error(self, message: str) -> SettingError:
        file = f"{self.source}, line {self.line}: " if self.line else f"{self.source}: " * bool(self.source)
        return SettingError(f"{file}{self.path or 'The problem'} {message}", "problem")

    def _inner(self, value: Any, name: str, node: yaml.Node | None, key: yaml.Node | None) -> "_Place":
        line = key.start_mark.line + 1 if key else self.line
        return _Place(value, self.source, node, f"{self.path}.{name:.80}".lstrip(".") if name else self.path, line)

    def entries(self, known: Sequence[str] | None = None, required: Sequence[str] = ()) -> dict[str, "_Place"]:
        if not isinstance(self.value, Mapping) or not self.value:
            raise self.error(f"must be a mapping with at least one entry, not {self.value!r:.60}.")
        pairs = self.node.value if isinstance(self.node, yaml.MappingNode) else []
        nodes, found = {key.value: (node, key) for key, node in pairs}, {}
        for key, value in self.value.items():
            place = self._inner(value, str(key), *nodes.get(str(key), (None, None)))
            if not (name := str(key)).strip() or not name.replace("\xa0", " ").isprintable() or name in found:
                raise self.error(f"has the name {name!r:.80}, which is empty, repeated or holds a control character.")
            if known is not None and name not in known:
                raise place.error(f"is not among {', '.join(known):.300}.{suggest(name, known)}")
            found[name] = place
        for name in (name for name in required if name not in found):
            raise self.error(f"has no entry {name}.")
        return found

    def items(self) -> list["_Place"]:
        """A list's items. Anything else is a list of one, and nothing an empty one."""
        if not isinstance(self.value, list | tuple):
            return [self] * (self.value is not None)
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [None] * len(self.value)
        return [self._inner(value, "", node, node) for value, node in zip(self.value, nodes, strict=True)]

    def indices(self, kind: str, known: Sequence[str]) -> tuple[int, ...]:
        for item in self.items():
            if (name := str(item.value)) not in known:
                raise item.error(f"names {name!r:.80}, which is not among the {kind}.{suggest(name, known)}")
        if len(set(found := tuple(known.index(str(item.value)) for item in self.items()))) < len(found):
            raise self.error(f"names one of the {kind} twice.")
        return found

    def number(self, least: float = -math.inf, most: float = math.inf) -> float:
        """Also from text such as 1/3, and a probability from 30%."""
        value, found = self.value, math.nan
        with suppress(ValueError, ArithmeticError):
            if isinstance(value, str):
                text = value.replace("%", "/100") if most == 1 else value
                above, _, below = text.replace("\u2212", "-").partition("/")
                found = float(above) / float(below or 1)
            elif isinstance(value, Real) and not isinstance(value, bool):
                found = float(value)
        if not (math.isfinite(found) and least <= found <= most):
            bounds = f" from {least:g}" * math.isfinite(least) + f" to {most:g}" * math.isfinite(most)
            hint = " Write numbers with a decimal point, and without thousands separators." * (
                value is None or "," in str(value)
            )
            raise self.error(f"must be a number{bounds}, not {value!r:.60}.{hint}")
        return found


def read_problem(description: Description) -> Decision:
    """The problem that a mapping describes, a YAML file at a path or an fsspec URL, or an example's name."""
    if not isinstance(description, str | os.PathLike):
        return _Reader(_Place(description)).problem()
    path = locate(description)
    path = path if path.is_file() else EXAMPLES.get(str(description), path)
    with yaml_files.reading(shown(path)):
        loader = yaml_files.Loader(yaml_files.text_of(path))
        node = loader.get_single_node()
        value = node and loader.construct_document(node)
    if isinstance(description, trust.Untrusted):  # so is a function that the file names
        value = trust.mark(value, description.source)
    return _Reader(_Place(value, shown(path), node)).problem()


class _Reader:
    def __init__(self, root: _Place) -> None:
        self.root, sections = root, ("unknowns", "tests", "decisions")
        version = root.entries().get("format_version")
        if version and version.value != FORMAT_VERSION:
            raise version.error(f"is {version.value!r:.20}, and this release reads {FORMAT_VERSION}.")
        self.top = root.entries((*sections, "format_version"), sections)
        self.unknowns, self.tests, self.decisions = (self.top[name].entries() for name in sections)
        for name in (name for name in sections if len(self.top[name].value) > MOST_ENTRIES):
            raise self.top[name].error(f"may have at most {MOST_ENTRIES} entries.")
        self.values: dict[int, dict[str, Any]] = {}  # of each unknown: by name, as they were given

    def problem(self) -> Decision:
        unknowns = self._unknowns()
        tests = tuple(self._test(*each) for each in self.tests.items())
        _in_order(self.tests, [test.after for test in tests], "after")
        if sum(test.repeats for test in tests) > MOST_ENTRIES:
            raise self.top["tests"].error(f"may have at most {MOST_ENTRIES} repeats in all.")
        decisions = tuple(self._decision(*each) for each in self.decisions.items())
        if all(decision.after for decision in decisions):
            raise self.top["decisions"].error("needs one without `after`, such as `nothing: {payoff: 0}`.")
        try:
            return Decision(unknowns, tests, decisions)
        except SettingError as error:
            raise self.top["unknowns"].error(str(error)) from None

    def _unknowns(self) -> tuple[Unknown, ...]:
        tables, parents, found = list(self.unknowns.values()), [tuple[int, ...]()] * len(self.unknowns), {}
        for i, place in enumerate(tables):
            if any(isinstance(each.value, Mapping) for each in place.entries().values()):
                fields = place.entries(*[("given", "probabilities")] * 2)
                tables[i], parents[i] = fields["probabilities"], self._about(fields["given"])
        for i in _in_order(self.unknowns, parents, "given"):
            self.values[i], chances = self._distributions(tables[i], parents[i])
            found[i] = Unknown(list(self.unknowns)[i], tuple(self.values[i]), chances)
        return tuple(found[i] for i in range(len(found)))

    def _about(self, place: _Place) -> tuple[int, ...]:
        if not (found := place.indices("unknowns", list(self.unknowns))):
            raise place.error("must name an unknown, or a list of them.")
        return found

    def _cells(self, place: _Place, unknowns: Sequence[int]) -> Iterator[_Place]:
        """The entry for each combination of the unknowns' values, from a mapping with a level for each."""
        if not unknowns:
            yield place
            return
        names = list(self.values[unknowns[0]])
        entries = place.entries(names, names)
        for name in names:
            yield from self._cells(entries[name], unknowns[1:])

    def _distributions(self, place: _Place, given: tuple[int, ...]) -> tuple[dict[str, Any], Table]:
        rows = {cell: cell.entries() for cell in self._cells(place, given)}
        names, numbers = {str(key): key for cell in rows for key in cell.value}, []
        if len(names) > MOST_ENTRIES:
            raise place.error(f"may have at most {MOST_ENTRIES} different names.")
        _check_spelling(place, list(rows.values()), list(names))
        for cell, row in rows.items():
            chances = [row[name].number(0, 1) if name in row else 0.0 for name in names]
            if abs((total := math.fsum(chances)) - 1) > 1e-6:
                hint = " Fractions such as 1/3 are exact." * (abs(total - 1) < 0.011)
                raise cell.error(f"has probabilities that sum to {total:.7g}, not 1.{hint}")
            numbers += [chance / total for chance in chances]
        return names, Table(given, tuple(numbers))

    def _after(self, fields: dict[str, _Place]) -> tuple[int, ...]:
        return fields["after"].indices("tests", list(self.tests)) if "after" in fields else ()

    def _test(self, name: str, place: _Place) -> Test:
        fields = place.entries(("about", "cost", "repeats", "after", "outcomes"), ("about", "cost"))
        about, repeats = self._about(fields["about"]), fields["repeats"].number(1) if "repeats" in fields else 1
        if repeats % 1:
            raise fields["repeats"].error(f"must be a whole number, not {repeats:g}.")
        if "outcomes" in fields:
            named, chances = self._distributions(fields["outcomes"], about)
            outcomes = tuple(named)
        elif math.prod(len(self.values[i]) for i in about) > MOST_ENTRIES:
            raise place.error(f"may have at most {MOST_ENTRIES} outcomes.")
        else:
            outcomes = tuple("+".join(each) for each in itertools.product(*(self.values[i] for i in about)))
            chances = Table(about, tuple(np.eye(len(outcomes)).ravel().tolist()))
        return Test(name, outcomes, chances, fields["cost"].number(0), int(repeats), self._after(fields))

    def _decision(self, name: str, place: _Place) -> Option:
        fields = place.entries(("payoff", "after"), ("payoff",))
        terms = fields["payoff"].items() or [fields["payoff"]]
        tables = tuple(table for term in terms for table in self._term(term))
        if sum(not table.unknowns for table in tables) > 1:
            raise fields["payoff"].error("has several numbers. Write their sum, without thousands separators.")
        return Option(name, tables, self._after(fields))

    def _term(self, place: _Place) -> Iterator[Table]:
        known, value = list(self.unknowns), place.value
        if isinstance(value, Mapping):
            for name, table in place.entries(known).items():
                about = (known.index(name),)
                yield Table(about, tuple(cell.number() for cell in self._cells(table, about)))
        elif callable(value):
            yield self._tabulate(value, place)
        elif isinstance(value, str) and all(word.isidentifier() for word in value.split(".")):
            try:
                function = trust.import_path(value)
            except SettingError as error:
                raise place.error(f"is no number, table or function. {error}") from None
            yield self._tabulate(function, place)
        elif isinstance(value, str) and all(word.isidentifier() for word in value.replace(":", ".").split(".")):
            raise place.error(f"names a function with a colon. Write {value.replace(':', '.'):.80}.")
        else:
            yield Table((), (place.number(),))

    def _tabulate(self, function: Callable[..., float], place: _Place) -> Table:
        """A function's arguments are named after unknowns, and `**values` takes all."""
        if not callable(function):
            raise place.error(f"names {place.value}, which is no function.")
        known, parameters = list(self.unknowns), inspect.signature(function).parameters.values()
        single = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        unused = set(known) - {p.name for p in single}
        near = [p.name for p in single if any(_alike(p.name, name) for name in unused)]  # a default would hide a slip
        named = [p.name for p in single if p.name in (*known, *near) or p.default is p.empty]
        for name in (name for name in named if name not in known):
            raise place.error(f"is a function of {name}, which is not among the unknowns.{suggest(name, known)}")
        names = known if any(p.kind is p.VAR_KEYWORD for p in parameters) else named
        about, numbers = tuple(map(known.index, names)), list[float]()
        if math.prod(len(self.values[i]) for i in about) > MOST_STATES:
            raise place.error(f"is a function of unknowns that can take over {MOST_STATES:,} values together.")
        for values in itertools.product(*(self.values[i].values() for i in about)):
            try:
                result = function(**(arguments := dict(zip(names, values, strict=True))))
            except Exception as error:
                raise place.error(f"raises {error!r:.200} for {arguments!r:.200}.") from error
            if not isinstance(result, Real | np.bool_) or not math.isfinite(result):
                raise place.error(f"must give a number, and gives {result!r:.60} for {arguments}.")
            numbers.append(float(result))
        table = np.reshape(numbers, [len(self.values[i]) for i in about])
        for axis, name in enumerate(names):
            if name in named and table.shape[axis] > 1 and not np.ptp(table, axis).any():
                given = list(self.values[about[axis]].values())
                warn(str(place.error(f"gives the same for every value of {name}. It was given {given!r:.200}.")))
        return Table(about, tuple(numbers))


def _in_order(places: dict[str, _Place], earlier: Sequence[Sequence[int]], field: str) -> list[int]:
    try:
        return list(graphlib.TopologicalSorter(dict(enumerate(earlier))).static_order())
    except graphlib.CycleError as error:
        circle = [list(places)[i] for i in reversed(error.args[1])]
        raise places[circle[0]].entries()[field].error(f"makes a circle: {f' {field} '.join(circle)}.") from None


def _alike(name: str, other: str) -> bool:
    """Whether one may be a slip for the other. Names that differ only in their numbers are meant to."""
    first, second = ("".join(filter(str.isalpha, each.lower())) for each in (name, other))
    swapped = len(first) <= 4 and sorted(first) == sorted(second)
    near = swapped or SequenceMatcher(None, first, second).ratio() >= 0.75
    return name.lower() == other.lower() or (first != second and near)


def _check_spelling(place: _Place, rows: list[dict[str, _Place]], names: list[str]) -> None:
    """A row may leave out what cannot happen, so a slip of the pen would otherwise pass for one more outcome."""
    if any(len(row) == len(names) for row in rows):
        return
    uncertain = list({frozenset(row): row for row in rows if len(row) > 1}.values())
    for row, other in itertools.pairwise(uncertain):
        for name, slip in itertools.product(row, other) if len(row) == len(other) <= _MOST_COMPARED else ():
            if name not in other and slip not in row and _alike(name, slip):
                raise other[slip].error(f"is {name} in another row. If they do differ, add `{name}: 0` to this one.")
    if uncertain:
        advice = "If none is misspelt, list them all in one row, with 0 for what cannot happen."
        warn(str(place.error(f"has the names {', '.join(names):.300}, and no row with all of them. {advice}")))
