"""How well a scorer tells demonstrated pairs from others: figures, histograms, and the report of a test."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from lightning.pytorch.loggers import TensorBoardLogger

from rl_lightning.core.data.transitions import Transitions
from rl_lightning.errors import SettingError
from rl_lightning.files import Location, locate, replacing, shown
from rl_lightning.memory import Demonstrations
from rl_lightning.rewards.formulas import COMBINATIONS, Combination
from rl_lightning.rewards.inputs import random_actions
from rl_lightning.rewards.scorers import Scorer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BINS = np.linspace(0, 1, 51)


def auc(positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    ordered = np.sort(negative)
    below = np.searchsorted(ordered, positive, "left") + np.searchsorted(ordered, positive, "right")
    return float(below.mean() / (2 * len(negative)))


def js_divergence(first: np.ndarray, second: np.ndarray) -> float:
    """Between the histograms of two sets of scores, in bits: 0 if they are equal, and 1 if they do not overlap."""
    p, q = (np.histogram(scores, _BINS)[0] / len(scores) for scores in (first, second))
    return float(sum((x[x > 0] * np.log2(2 * x[x > 0] / (p + q)[x > 0])).sum() for x in (p, q)) / 2)


class Scores(NamedTuple):
    """D of the same states with the demonstrated action, another random one, and another state's demonstrated one."""

    expert: np.ndarray
    random: np.ndarray
    shuffled: np.ndarray

    def figures(self) -> dict[str, float]:
        """All but `auc_shuffled` set the demonstrated actions against the random ones. The threshold is 0.5."""
        n, hits, false_alarms = len(self.expert), int((self.expert >= 0.5).sum()), int((self.random >= 0.5).sum())
        ranks = {"auc": auc(self.expert, self.random), "auc_shuffled": auc(self.expert, self.shuffled)}
        means = {"mean_expert": float(self.expert.mean()), "mean_random": float(self.random.mean())}
        rates = {"accuracy": (hits + n - false_alarms) / (2 * n), "precision": hits / max(hits + false_alarms, 1)}
        rates |= {"recall": hits / n, "f1": 2 * hits / (n + hits + false_alarms)}
        counts = {"true_positives": float(hits), "false_negatives": float(n - hits)}
        counts |= {"false_positives": float(false_alarms), "true_negatives": float(n - false_alarms)}
        return ranks | means | {"js_divergence": js_divergence(self.expert, self.random)} | rates | counts


def score_pairs(scorer: Scorer, demonstrations: Demonstrations, combination: Combination | None, seed: int) -> Scores:
    """Score every step of the demonstrations. The other actions follow from the seed alone."""
    transitions, rng = Transitions(demonstrations, scorer), np.random.default_rng(seed)
    pairs = transitions.read(np.arange(len(transitions)), outcomes=False)
    others = random_actions(scorer.actions, pairs.action, rng, pairs.get("action_mask")), rng.permutation(pairs.action)
    return Scores(*(scorer.score(pairs.observation, action, combination) for action in (pairs.action, *others)))


def score_combinations(scorer: Scorer, demonstrations: Demonstrations, seed: int) -> dict[str, Scores]:
    """A panel for each way to combine the scorer's levels, by title. Its own comes first."""
    combinations = [None] if scorer.levels == 1 else [scorer.checked(None), *COMBINATIONS, *range(scorer.levels)]
    return {title(each): score_pairs(scorer, demonstrations, each, seed) for each in combinations}


def title(combination: Combination | None) -> str:
    return f"level {combination}" if isinstance(combination, int) else combination or "single-level"


def table(panels: dict[str, Scores]) -> str:
    """The figures as text, with a column for each panel."""
    columns = [scores.figures() for scores in panels.values()]
    rows = [["", *panels]]
    for name in columns[0]:
        rows.append([f"eval/{name}", *(f"{each[name]:.{0 if name.endswith('tives') else 3}f}" for each in columns)])
    return "\n".join(f"{first:20}" + "".join(f"{cell:>13}" for cell in cells) for first, *cells in rows)


def draw(panels: dict[str, Scores], path: Location) -> "Figure":
    """Save overlaid histograms, a plot for each panel, and return the matplotlib figure."""
    from matplotlib.figure import Figure  # slow to import

    columns = min(len(panels), 2 if len(panels) <= 4 else 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    for i, (name, scores) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, i, xlabel="D(s, a)", ylabel="pairs", xlim=(0, 1), yscale="log")
        axes.hist(scores.expert, _BINS.tolist(), alpha=0.6, label="demonstrated action")
        axes.hist(scores.random, _BINS.tolist(), alpha=0.6, label="random action")
        axes.set_title(f"{name}: AUC {auc(scores.expert, scores.random):.3f}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    try:
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=100)
    except SettingError:
        raise
    except ValueError as error:  # an unknown format
        raise SettingError(f"Cannot write {path}: {error}.") from None
    return figure


def report(panels: dict[str, Scores], episodes: int, step: int, boards: list[TensorBoardLogger]) -> str:
    """The text that a test prints. Histograms go to each of the `boards`, and into its folder."""
    own = next(iter(panels.values()))
    text = f"{len(own.expert):,} pairs of {episodes:,} episodes, after {step:,} steps of training\n{table(panels)}"
    for board in boards:
        path = locate(board.log_dir) / "scores.png"
        board.experiment.add_figure("eval/scores", draw(panels, path), step)
        for name, values in own._asdict().items():
            board.experiment.add_histogram(f"eval/scores_{name}", values, step)
        text += f"\nHistograms: {shown(path)}, and in TensorBoard"
    return text
