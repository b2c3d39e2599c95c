"""The best scores in a checkpoint of format 1 count wrapped rewards, and cannot be compared with the task's own."""

import math

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from rl_lightning.errors import warn

_RETURNS = {f"{kind}/return": f"{kind}/wrapped_return" for kind in ("train", "eval")}


def differ(scalars: dict[str, float]) -> bool:
    """Whether wrappers have changed a return."""
    pairs = [(scalars[own], scalars[wrapped]) for own, wrapped in _RETURNS.items() if wrapped in scalars]
    return not all(math.isclose(*pair, rel_tol=1e-5, abs_tol=1e-9) for pair in pairs)


def forget(trainer: Trainer) -> None:
    """Reset each callback that holds a best return. The files that they have saved stay."""
    watching = [each for each in vars(trainer)["callbacks"] if getattr(each, "monitor", None) in _RETURNS]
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
            callback.forget_best(trainer)
    if holding and trainer.is_global_zero:
        warn("The best score is reset: the checkpoint's counted wrapped rewards, and return is now the task's own.")
