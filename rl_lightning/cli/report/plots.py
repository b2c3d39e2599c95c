"""Learning curves with bands."""

import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rl_lightning.cli.report.logs import Curve
from rl_lightning.cli.report.statistics import band

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def learning_curves(
    panels: Mapping[str, Mapping[str, Sequence[Curve]]], metric: str, threshold: float | None = None
) -> Figure:
    """Side by side, a panel for each title. In it, for each label, its runs' interquartile mean and its interval."""
    labels = list(dict.fromkeys(label for groups in panels.values() for label in groups))
    texts = [textwrap.fill(textwrap.shorten(label, 200, placeholder=" …"), 105) for label in labels]
    columns = min(max(100 // (max(map(len, texts)) + 8), 1), len(labels))
    legend_lines = -(-sum(text.count("\n") + 1 for text in texts) // columns)
    figure, lines = Figure((9, 3.4 + 0.22 * legend_lines), layout="constrained"), {}
    for axes, (title, groups) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for label, curves in groups.items():
            (steps, estimate), colour = band(curves), COLOURS[labels.index(label) % len(COLOURS)]
            axes.fill_between(steps, estimate.low, estimate.high, color=colour, alpha=0.18, linewidth=0)
            marker = "o" if len(steps) < 6 else None
            (lines[label],) = axes.plot(steps, estimate.middle, color=colour, linewidth=2, marker=marker)
        if threshold is not None:
            axes.axhline(threshold, color="#666666", linestyle=":", linewidth=1)
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="Environment steps", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    figure.axes[0].set_ylabel(metric, parse_math=False)
    handles = [lines[label] for label in labels]
    legend = figure.legend(handles, texts, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
