"""When a saved best score cannot be compared with new scores: on another task, or if it counts wrapped rewards."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from rl_lightning import settings
from rl_lightning.errors import warn

_RETURNS = {f"{kind}/return": f"{kind}/wrapped_return" for kind in ("train", "eval")}


def differ(scalars: dict[str, float]) -> bool:
    """Whether wrappers have changed a return."""
    pairs = [(scalars[own], scalars[wrapped]) for own, wrapped in _RETURNS.items() if wrapped in scalars]
    return not all(math.isclose(*pair, rel_tol=1e-5, abs_tol=1e-9) for pair in pairs)


def forget_wrapped(trainer: Trainer) -> None:
    reason = "the checkpoint's counted wrapped rewards, and return is now the task's own"
    _forget(trainer, _RETURNS.__contains__, "wrapped", reason)


def _tasks(chosen: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings that give `train/` and `eval/` scalars their meaning."""
    train: dict[str, Any] = {
        "env": chosen.get("env"),
        "kwargs": chosen.get("env_kwargs") or {},
        "wrappers": chosen.get("wrappers") or [],
    }
    own, wrappers = chosen.get("eval_env") is not None, chosen.get("eval_wrappers")
    kwargs = ({} if own else train["kwargs"]) | (chosen.get("eval_env_kwargs") or {})
    judged = {"env": chosen["eval_env"] if own else train["env"], "kwargs": kwargs}
    judged |= {"wrappers": train["wrappers"] if wrappers is None else wrappers, "limit": chosen.get("eval_max_steps")}
    return {"train": train, "eval": judged}


def changed_tasks(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Which of "train" and "eval" is another task than in a checkpoint."""
    before, after = _tasks(saved), _tasks(now)
    return [kind for kind in before if settings.differ(before[kind], after[kind])]


def forget_tasks(trainer: Trainer, kinds: list[str]) -> None:
    reason = "it was reached on another task"
    _forget(trainer, lambda monitor: monitor.partition("/")[0] in kinds, "earlier-task", reason)


def _forget(trainer: Trainer, affected: Callable[[str], bool], label: str, reason: str) -> None:
    """Reset each callback that holds such a best score. The files that they have saved stay."""
    watching = [each for each in vars(trainer)["callbacks"] if affected(getattr(each, "monitor", None) or "")]
    scores = [getattr(each, "best_model_score", getattr(each, "best_score", None)) for each in watching]
    holding = [each for each, score in zip(watching, scores, strict=True) if score is not None and math.isfinite(score)]
    for callback in holding:
        worst = torch.tensor(math.inf if getattr(callback, "mode", "max") == "min" else -math.inf)
        if isinstance(callback, ModelCheckpoint):
            callback.best_k_models, callback.kth_value, callback.kth_best_model_path = {}, worst, ""
            callback.best_model_score, callback.best_model_path = None, ""
        elif isinstance(callback, EarlyStopping):
            callback.best_score, callback.wait_count = worst, 0
        elif hasattr(callback, "forget_best"):
            callback.forget_best(trainer, label)
    if holding and trainer.is_global_zero:
        warn(f"The best score is reset: {reason}.")
