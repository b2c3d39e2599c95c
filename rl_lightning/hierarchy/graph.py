"""Which kinds of object must be gone before another can be taken or passed, with the evidence for each pair."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from rl_lightning.hierarchy.evidence import WAYS, Evidence, Way, kinds_in

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.figure import Figure

_CHANCE = 1e-4  # a run of failures that is less likely than this is no accident
_FEWEST_FAILURES, _HOPELESS_TRIES = 5, 20
_RELIABLE = 2 / 3  # of the tries should succeed once every cause is gone
_VERDICTS = ("independent", "unknown", "cause")


class Finding(NamedTuple):
    """The tries at an effect while a possible cause was on the board, and while none was. Each is (successes, tries).

    `present` leaves out the tries at which another suspect was on the board too.
    """

    verdict: Literal["cause", "implied", "independent", "apart", "unknown"]
    way: Way
    present: tuple[int, int]
    gone: tuple[int, int]


def plane_names(layout: dict[str, list[str]] | None, planes: int) -> list[str]:
    """The environment's names for its planes, or else their numbers."""
    names = (layout or {}).get("planes", [])
    return names if len(set(names)) == len(names) == planes else ["player", *map(str, range(1, planes))]


def _finding(evidence: Evidence, cause: int, effect: int, way: Way, removable: int) -> Finding:
    attempts, bit = evidence.attempts[effect, way], 1 << cause
    allowed = attempts.harmless or evidence.objects & ~removable | 1 << effect
    present, gone = attempts.among(allowed, bit), attempts.among(allowed & ~bit)
    if not attempts.harmless:  # either it cannot be done, or it was hardly tried with everything out of the way
        return Finding(
            "independent" if attempts.among(allowed)[1] >= _HOPELESS_TRIES else "unknown", way, present, gone
        )
    if present[0]:
        return Finding("independent", way, present, gone)
    failing = 1 - gone[0] / (gone[1] + 2)  # the chance of a failure without any cause, on the high side
    sure = present[1] >= _FEWEST_FAILURES and failing ** present[1] < _CHANCE
    return Finding("cause" if sure else "unknown", way, present, gone)


class CausalGraph:
    """`evidence` has a `Finding` for each (cause, effect) pair of plane names. `print` shows it as text.

    `unexplained` has the successes and tries of each (object, way) that often fails although all its causes are gone.
    """

    def __init__(self, evidence: Evidence, names: Sequence[str]) -> None:
        import networkx as nx  # slow to import

        kinds = list(kinds_in(evidence.objects))
        removable = sum(1 << kind for kind in kinds if evidence.attempts[kind, "taken"].harmless)
        self.objects, self.evidence = [names[kind] for kind in kinds], dict[tuple[str, str], Finding]()
        contexts = {context for attempts in evidence.attempts.values() for context in attempts.tries}
        beside = {kind: functools.reduce(int.__or__, (c for c in contexts if c >> kind & 1), 0) for kind in kinds}
        for cause, effect in itertools.permutations(kinds, 2):
            findings = [_finding(evidence, cause, effect, way, removable) for way in WAYS]
            strongest = max(findings, key=lambda each: (_VERDICTS.index(each.verdict), each.present[0] + each.gone[0]))
            if beside[cause] and beside[effect] and not beside[cause] >> effect & 1:  # as two states of one door are
                strongest = strongest._replace(verdict="apart")
            self.evidence[names[cause], names[effect]] = strongest
        self.unexplained: dict[tuple[str, Way], tuple[int, int]] = {}
        for kind, way in itertools.product(kinds, WAYS):
            successes, tries = (attempts := evidence.attempts[kind, way]).among(attempts.harmless)
            if successes and tries >= _HOPELESS_TRIES and successes < _RELIABLE * tries:
                self.unexplained[names[kind], way] = successes, tries
        graph = nx.DiGraph(self._pairs("cause"))
        for pair in sorted(self._pairs("cause") + self._pairs("unknown")):
            rest = nx.restricted_view(graph, [], [pair])
            if set(pair) <= rest.nodes and nx.has_path(rest, *pair):
                self.evidence[pair] = self.evidence[pair]._replace(verdict="implied")
                graph.remove_edges_from([pair])

    def _pairs(self, verdict: str) -> list[tuple[str, str]]:
        return [pair for pair, finding in self.evidence.items() if finding.verdict == verdict]

    def _never(self) -> dict[tuple[str, Way], None]:
        """What has never succeeded, and was hardly tried with everything else out of the way."""
        findings = ((effect, self.evidence[cause, effect]) for cause, effect in self._pairs("unknown"))
        return {(effect, each.way): None for effect, each in findings if not each.gone[0]}

    def _open_questions(self) -> list[tuple[str, str]]:
        """The other unknown pairs."""
        return [pair for pair in self._pairs("unknown") if self.evidence[pair].gone[0]]

    @property
    def edges(self) -> set[tuple[str, str]]:
        """The (cause, effect) pairs, without those that others imply."""
        return set(self._pairs("cause"))

    @property
    def unknown(self) -> set[tuple[str, str]]:
        """The pairs that were never tested by themselves, or too seldom."""
        return set(self._pairs("unknown"))

    def to_networkx(self) -> "nx.DiGraph":
        """The objects and the edges, each with the fields of its `Finding`."""
        import networkx as nx

        graph = nx.DiGraph()
        graph.add_nodes_from(self.objects)
        graph.add_edges_from((*pair, self.evidence[pair]._asdict()) for pair in self._pairs("cause"))
        return graph

    def __repr__(self) -> str:
        return f"<CausalGraph with the edges {sorted(self.edges)}>"

    def __str__(self) -> str:
        lines = []
        for cause, effect in self._pairs("cause"):
            _, way, present, gone = self.evidence[cause, effect]
            lines.append(
                f"{cause} → {effect}: {way} in {present[0]:,} of {present[1]:,} tries while {cause} was there, "
                f"and in {gone[0]:,} of {gone[1]:,} once it was gone"
            )
        lines = lines or ["No object was found to wait for another."]
        for (name, way), (successes, tries) in self.unexplained.items():
            lines.append(f"Unexplained: {name} was {way} in only {successes:,} of {tries:,} tries, with no cause left")
        for effect in self.objects:
            if causes := [cause for cause, other in self._open_questions() if other == effect]:
                lines.append(f"Unknown: whether {effect} waits for {', '.join(causes)}")
        for way in WAYS:
            if names := [name for name, each in self._never() if each == way]:
                lines.append(f"Never {way}, and seldom tried with all else gone: {', '.join(names)}")
        return "\n".join(lines)

    def draw(self) -> "Figure":
        """A Matplotlib figure, with causes to the left of their effects. Unknown pairs are dashed."""
        import networkx as nx
        from matplotlib.figure import Figure

        groups = nx.condensation(self.to_networkx())
        columns = [
            sorted((name for group in layer for name in groups.nodes[group]["members"]), key=self.objects.index)
            for layer in nx.topological_generations(groups)
        ]
        rows = max(map(len, columns), default=1)
        figure = Figure((max(1.9 * len(columns), 5), 0.7 * rows + 0.9), dpi=80)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.7, max(len(columns), 1) - 0.3), ylim=(rows + 0.2, -0.7))
        axes.set_axis_off()
        labels, box = {}, {"boxstyle": "round,pad=0.4", "facecolor": "#e8f0fa", "edgecolor": "#456"}
        doubtful = {name for name, _ in self._never()}
        for x, column in enumerate(columns):
            for y, name in enumerate(reversed(column)):
                outline = {"linestyle": "--" if name in doubtful else "-"}
                labels[name] = axes.text(x, y, name, ha="center", va="center", bbox=box | outline, parse_math=False)
        styles: dict[str, dict] = {
            "unknown": {"linestyle": "--", "color": "#aaa", "connectionstyle": "arc3,rad=0.3"},
            "cause": {"lw": 1.6},
        }
        for verdict, style in styles.items():
            for cause, effect in self._open_questions() if verdict == "unknown" else self._pairs(verdict):
                ends = {"patchA": labels[cause].get_bbox_patch(), "patchB": labels[effect].get_bbox_patch()}
                places = labels[effect].get_position(), labels[cause].get_position()
                axes.annotate("", *places, arrowprops={"arrowstyle": "-|>", "color": "black", **ends, **style})
        figure.text(0.5, 0.03, "An arrow's tail must be gone first. Dashed: unknown.", ha="center", color="#555")
        return figure
