"""The corpus's dialogues as transitions of the environment."""

import numpy as np

from rl_lightning.envs.dialogue.corpus import Corpus, Dialogue
from rl_lightning.envs.dialogue.tracker import BIT_NAMES, Tracker


def transitions(corpus: Corpus, split: str, without_domain: str | None) -> dict[str, np.ndarray]:
    """A row for each usable system turn. Within a dialogue, a row's next observation is the next row's observation."""
    observations, actions, next_observations, terminated = [], [], [], []
    for dialogue in corpus.dialogues(split):
        if without_domain not in dialogue.domains:
            states, chosen = _replay(corpus, dialogue, without_domain)
            observations += states[:-1]
            next_observations += states[1:]
            actions += chosen
            terminated += [turn == len(chosen) - 1 for turn in range(len(chosen))]
    seen, following = np.array([observations, next_observations], np.int8).reshape(2, -1, len(BIT_NAMES))
    ends = {"terminated": np.array(terminated, bool), "truncated": np.zeros(len(actions), bool)}
    return {"observation": seen, "action": np.array(actions, np.int64), "next_observation": following, **ends}


def _replay(corpus: Corpus, dialogue: Dialogue, without_domain: str | None) -> tuple[list[np.ndarray], list[int]]:
    """The states at the usable turns and after the last of them, and the actions between."""
    tracker, vocabulary = Tracker(corpus.database), corpus.vocabulary
    states, usable, actions = [], [], []
    for turn, (user, system) in enumerate(dialogue.exchanges):
        tracker.hear_user(user)
        states.append(tracker.observation())
        tracker.hear_system(system)
        action = vocabulary.nearest(system)
        if action is not None and all(act[0] != without_domain for act in system + vocabulary.actions[action]):
            usable.append(turn)
            actions.append(action)
    tracker.hear_user(())  # the system has the last word
    states.append(tracker.observation())
    return [states[turn] for turn in (*usable, usable[-1] + 1)] if usable else [], actions
