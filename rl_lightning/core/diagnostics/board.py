"""What only TensorBoard takes: histograms, the settings as text and for the HParams tab, and a layout of curves."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import yaml
from lightning.pytorch.loggers import TensorBoardLogger

from rl_lightning.core.loop.lightning_internals import events_of
from rl_lightning.settings import Settings

_BINS = 30
_MOST_VALUES = 4096  # that a histogram counts. It takes a larger tensor's at even intervals.
_LONGEST_VALUE = 200  # characters of a setting in the HParams tab
_LAYOUT = {  # the scalars of each chart, as regular expressions
    "Score": {
        "Return": "(train|eval)/(return|value|reward_threshold)",
        "Success": "(train|eval)/success",
        "Episode length": "(train|eval)/length",
    },
    "Critic": {
        "Predicted value and the return that followed": "value/(predicted|discounted_return)",
        "Explained variance": "train/explained_variance",
        "TD error": "train/td_error.*",
    },
    "Exploration": {
        "Entropy": "train/entropy",
        "Noise": "train/(std|epsilon)",
        "Actions at their bounds": "train/actions_at_bounds",
    },
    "Updates": {
        "Gradient norm": "train/grad_norm/.*",
        "KL and clip fraction": "train/(approx_kl|clip_fraction)",
        "Dead units": "train/dead_units/.*",
    },
    "Time": {"Seconds": "time/.*_seconds", "Steps per second": "time/steps_per_second"},
}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in (bool, int, float, type(None)) else "".join(str(value))


def _columns(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = prefix if key in ("class_path", "init_args") else f"{prefix}.{key}".lstrip(".")
        if isinstance(value, dict):
            yield from _columns(value, name)
        elif value is not None:
            text = str(value).encode(errors="backslashreplace").decode()[:_LONGEST_VALUE]
            yield name, value if type(value) in (int, float) else text


def write_settings(board: TensorBoardLogger, config: Settings, step: int) -> None:
    """`config` is laid out as a config.yaml is.

    No list of metrics is announced. TensorBoard then offers every scalar, and the settings of all runs, not of one.
    """
    from torch.utils.tensorboard.summary import hparams

    config = _plain(config)
    lines = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).splitlines()
    board.experiment.add_text("config", "\n".join(f"    {line}" for line in lines), step)  # Markdown's code block
    model = config["model"]
    columns = {"algorithm": model["class_path"], "seed": config.get("seed_everything"), **model["init_args"]}
    _, session, _ = hparams(dict(_columns(columns)), {})
    events_of(board).add_summary(session, step)


def write_layout(board: TensorBoardLogger, scalars: set[str], step: int) -> None:
    """The charts of the Custom Scalars tab that some of these scalars fill."""
    from torch.utils.tensorboard.summary import custom_scalars

    layout = {
        group: filled
        for group, charts in _LAYOUT.items()
        if (
            filled := {
                title: ["Multiline", [f"^{tags}$"]]
                for title, tags in charts.items()
                if any(re.fullmatch(tags, name) for name in scalars)
            }
        )
    }
    events_of(board).add_summary(custom_scalars(layout), step)


def write_histograms(board: TensorBoardLogger, arrays: dict[str, np.ndarray], step: int) -> None:
    """`add_histogram` sorts every value into 1,500 bins, which takes longer than a small run's epoch."""
    for name, array in arrays.items():
        values = array.ravel()[:: array.size // _MOST_VALUES | 1].astype(np.float64)
        if len(values) and np.isfinite(total := values.sum()):
            low, high = values.min(), values.max()
            width = (high - low) / _BINS or 1 / _BINS
            counts = np.bincount(((values - low) / width).astype(np.int64).clip(max=_BINS - 1))
            limits = low + width * np.arange(1, len(counts) + 1)
            moments = len(values), total, values @ values
            board.experiment.add_histogram_raw(name, low, high, *moments, limits.tolist(), counts.tolist(), step)
