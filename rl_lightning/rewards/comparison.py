"""Several reward models on the same pairs."""

import os
from collections.abc import Mapping
from typing import Any

from rl_lightning import checks
from rl_lightning.core.bases.agent import load
from rl_lightning.core.collect import require_same_spaces
from rl_lightning.errors import CheckpointError
from rl_lightning.files import locate
from rl_lightning.rewards import formulas, validation
from rl_lightning.rewards.offline_gan import OfflineGAN


def compare(
    models: Mapping[str, OfflineGAN | str | os.PathLike[str]],
    demonstrations: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    seed: int = 0,
    trust: bool = False,
) -> dict[str, dict[str, float]]:
    """Each model's `validate` figures by name. A multi-level model appears once for each combination.

    Args:
        models: Reward models or their checkpoints, by name.
        demonstrations: What they score.
        output: An image file for their histograms.
        seed: Of the other actions.
        trust: Allow a checkpoint to name code of its own.
    """
    if not isinstance(models, Mapping) or not models:
        raise checks.refuse("models", models, "a dictionary from names to reward models or their checkpoints")
    panels: dict[str, validation.Scores] = {}
    first = None
    for name, choice in models.items():
        model = load(choice, trust=trust) if isinstance(choice, str | os.PathLike) else choice
        if not isinstance(model, OfflineGAN):
            raise CheckpointError(f"{name} is a {type(model).__name__}, not an OfflineGAN or a MultiLevelGAN.")
        first = first or model
        require_same_spaces(model.policy, first.facts, "the first model", name)
        demonstrations = model.held_out(demonstrations)
        for each in formulas.COMBINATIONS if model.policy.levels > 1 else [None]:
            title = f"{name}, {each}" if each else name
            panels[title] = validation.score_pairs(model.policy, demonstrations, each, seed)
    if output is not None:
        validation.draw(panels, locate(output))
    return {name: scores.figures() for name, scores in panels.items()}
