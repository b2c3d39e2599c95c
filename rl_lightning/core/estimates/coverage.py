"""Whether a log has the actions that a policy would take."""

import numpy as np
import torch

_ASKED, _COMPARED = 1000, 20_000  # steps, at most
_NEIGHBOURS, _NEIGHBOURS_FOR_EACH_ACTION = 30, 5
_NEAR = 0.1  # always, among actions that span [-1, 1]
_USUAL = 0.98  # the share of the logged actions themselves that count as near to their neighbours'


def uncovered_share(state: np.ndarray, logged: np.ndarray, choices: np.ndarray, rng: np.random.Generator) -> float:
    """The share of the policy's choices that none of the nearest logged steps made, or for a Box came near.

    Each array has a row for each step. `choices` are as `choices_along` gives them, and `logged` as `as_choices` does.
    """
    compared = rng.permutation(len(state))[:_COMPARED]
    asked, discrete = compared[:_ASKED], choices.ndim == 2
    n = min(max(_NEIGHBOURS, _NEIGHBOURS_FOR_EACH_ACTION * choices.shape[1] * discrete), len(compared))
    with torch.autocast("cpu", enabled=False):
        distances = torch.cdist(torch.from_numpy(state[asked]), torch.from_numpy(state[compared])).fill_diagonal_(-1)
    near = compared[distances.topk(n, largest=False).indices.numpy()]  # each step comes first among its own
    if discrete:
        taken = np.zeros(choices[asked].shape, bool)
        np.put_along_axis(taken, logged.argmax(-1)[near], True, 1)
        return float((choices[asked] * ~taken).sum(-1).mean())
    theirs = logged[near, 0]
    usual = np.linalg.norm(theirs[:, 1:] - theirs[:, :1], axis=-1).min(1, initial=np.inf)
    distance = np.linalg.norm(theirs[:, None] - choices[asked][:, :, None], axis=-1).min(-1)
    return float((distance > max(np.quantile(usual, _USUAL, method="higher"), _NEAR)).mean())
