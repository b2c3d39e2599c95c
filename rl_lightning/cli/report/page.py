"""A comparison as a printed table, one self-contained HTML page, and CSV."""

import base64
import io
import math
import warnings
from pathlib import Path

import jinja2

from rl_lightning import __version__
from rl_lightning.cli.report import plots, tables
from rl_lightning.cli.report.comparison import Comparison, Group
from rl_lightning.errors import printable, say
from rl_lightning.files import Location, check_output, replacing, shown

_GROUP_COLUMNS = [
    *("task", "group", "metric", "runs", "fewest_steps", "most_steps"),
    *(f"{value}_{part}" for value in ("final", "best") for part in ("iqm", "low", "high")),
    *("threshold", "runs_reaching", "median_steps_to_threshold"),
]
_CURVE_COLUMNS = ["task", "group", "metric", "run", "seed", "step", "value"]
_MARKS = '<meta name="generator" content="rl_lightning', ",".join(_GROUP_COLUMNS), ",".join(_CURVE_COLUMNS)


def check_outputs(output: str | Path, overwrite: bool) -> list[Location]:
    """The page, the groups' CSV and the curves'. An earlier report may be replaced, and anything else is kept."""
    page = check_output(output, (".html",), overwrite=True)
    paths = [page, page.with_suffix(".csv"), page.with_name(f"{page.stem}-curves.csv")]
    for path, mark in zip(paths, _MARKS, strict=True):
        replaceable = overwrite or (path.is_file() and mark.encode() in path.read_bytes()[:1000])
        check_output(path, (".html", ".csv"), replaceable)
    return paths


def _table(comparison: Comparison, groups: list[Group]) -> tuple[list[str], list[list[str]]]:
    largest = max(abs(group.final.middle) for group in groups)
    digits = min(max(3 - math.floor(math.log10(largest or 1)), 0), 8) - (0.1 <= largest < 1)
    header, rows, threshold = ["Group", "Runs", "Steps", "Final (95% interval)", "Best"], [], comparison.threshold
    for group in groups:
        steps = " to ".join(f"{end:,}" for end in dict.fromkeys(group.steps))
        final, best = group.final.text(digits), f"{group.best.middle:,.{digits}f}"
        rows.append([group.label, str(len(group.runs)), steps, final, best])
        if threshold is not None:
            count, median = group.reaching(threshold)
            rows[-1].append(f"{f'{median:,.0f}' if math.isfinite(median) else 'never'} ({count} of {len(group.runs)})")
    return header if threshold is None else [*header, f"Steps to {threshold:g}"], rows


def _picture(comparison: Comparison, groups: list[Group]) -> str:
    curves = {printable(group.label): [run.curve for run in group.runs] for group in groups}
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks; the table has them
        figure = plots.learning_curves({"": curves}, comparison.metric, comparison.threshold)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _csv_files(comparison: Comparison) -> tuple[bytes, bytes]:
    summaries, points = [], []
    for group in comparison.groups:
        names, threshold = [group.task, group.label, comparison.metric], comparison.threshold
        reaching = (math.nan,) * 3 if threshold is None else (threshold, *group.reaching(threshold))
        numbers = [len(group.runs), *group.steps, *group.final, *group.best, *reaching]
        summaries.append([*names, *(f"{number:.12g}" if math.isfinite(number) else "" for number in numbers)])
        points += [[*names, str(run.folder), run.seed, *point] for run in group.runs for point in run.curve]
    return tables.as_csv(_GROUP_COLUMNS, summaries), tables.as_csv(_CURVE_COLUMNS, points)


def publish(comparison: Comparison, paths: list[Location]) -> None:
    """Print a table for each task, and write the files of `check_outputs`."""
    sections = []
    for task in dict.fromkeys(group.task for group in comparison.groups):
        groups = [group for group in comparison.groups if group.task == task]
        header, rows = _table(comparison, groups)
        say(printable(f"{task}: interquartile mean of {comparison.metric}"))
        say(tables.markdown(header, rows, aligned=True) + "\n")
        picture = _picture(comparison, groups[: len(plots.COLOURS)])
        sections.append({"task": task, "groups": groups, "header": header, "rows": rows, "picture": picture})
    for note in comparison.notes:
        say(printable(note))
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    html = template.render(comparison=comparison, sections=sections, colours=plots.COLOURS, version=__version__)
    for path, content in zip(paths, (html.encode(errors="replace"), *_csv_files(comparison)), strict=True):
        with replacing(path) as file:
            file.write(content)
    say(f"Report: {shown(paths[0])}, with {paths[1].name} and {paths[2].name} beside it")
