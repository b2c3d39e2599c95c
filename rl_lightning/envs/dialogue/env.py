"""The dialogue task as a Gymnasium environment."""

import operator
from typing import Annotated, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning import checks, settings
from rl_lightning.envs.dialogue import corpus, transcript
from rl_lightning.envs.dialogue.demonstrations import transitions
from rl_lightning.envs.dialogue.ontology import DOMAINS
from rl_lightning.envs.dialogue.tracker import BIT_NAMES, Tracker
from rl_lightning.envs.dialogue.user import User
from rl_lightning.envs.interface import Choice, Options, ResetResult, StepResult
from rl_lightning.errors import SettingError

_Domains = Annotated[list[str], checks.list_of(checks.one_of(*DOMAINS))]
_MAX_TURNS = 20
_SUCCESS, _FAILURE, _TURN = 80.0, -40.0, -1.0


class DialogueEnv(gym.Env[np.ndarray, Choice]):
    """Serve a simulated user who has a MultiWOZ goal, in dialogue acts.

    `reset(seed=s)` takes goal `s % n_goals`, so that `n_goals` seeds in a row play each goal once. A reset without a
    seed draws one.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}

    @settings.checked
    def __init__(
        self, split: corpus.Split = "train", domains: _Domains | None = None, render_mode: Literal["ansi"] | None = None
    ) -> None:
        """
        Args:
            split: Whose goals the users have: `train`, `val` or `test`. Without a training split, `train` is `val`.
            domains: Cut each goal down to these domains, and leave out the goals that use none. By default all five.
            render_mode: With `ansi`, `render` returns the transcript so far.
        """
        self.render_mode = render_mode
        self._corpus = corpus.load()
        self._actions = self._corpus.vocabulary.actions
        goals = [dialogue.goal or () for dialogue in self._corpus.dialogues(split)]
        if domains is not None:
            goals = [tuple(errand for errand in goal if errand.domain in domains) for goal in goals]
        self._goals = [goal for goal in goals if goal]
        if not self._goals:
            raise SettingError(f"No goal of the {split} split uses the domains {domains!r}. Name others, or none.")
        self.observation_space = spaces.MultiBinary(len(BIT_NAMES))
        self.action_space = spaces.Discrete(len(self._actions))
        self._running = False
        self._lines: list[str] = []

    @property
    def n_goals(self) -> int:
        return len(self._goals)

    @property
    def layout(self) -> dict[str, list[str]]:
        """The names of the `actions`, and of the bits of the `observation`."""
        return {"actions": self._corpus.vocabulary.names(), "observation": list(BIT_NAMES)}

    @property
    def action_labels(self) -> np.ndarray:
        """Each action's class for its set of domains, of intents and of slots: int64 [actions, 3]."""
        return self._corpus.vocabulary.labels()

    @property
    def action_features(self) -> np.ndarray:
        """Each action's domains, intents and slots as three multi-hot segments: float32 [actions, width]."""
        return self._corpus.vocabulary.features()

    def demonstrations(self, split: str = "train", without_domain: str | None = None) -> dict[str, np.ndarray]:
        """What people did: a row for each usable system turn of the corpus, one dialogue after another.

        Args:
            split: `train`, `val` or `test`, whatever the environment's own.
            without_domain: Leave out the dialogues whose goal uses this domain, and other turns that name it.

        Returns:
            `observation`, `action`, `next_observation`, `terminated` and `truncated` (false). No reward was recorded.
        """
        split = checks.one_of(*corpus.SPLITS)("split", split)
        return transitions(self._corpus, split, checks.one_of(None, *DOMAINS)("without_domain", without_domain))

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[np.ndarray]:
        super().reset(seed=seed)
        goal = self._goals[self.np_random.integers(self.n_goals) if seed is None else seed % self.n_goals]
        self._tracker = Tracker(self._corpus.database)
        self._user = User(goal, self._tracker, self.np_random)
        self._turns, self._running = 0, True
        self._lines = [transcript.goal_line(errand) for errand in goal] if self.render_mode else []
        return self._let_user_speak(), {}

    def step(self, action: Choice) -> StepResult[np.ndarray]:
        if not self._running:
            raise gym.error.ResetNeeded("No dialogue is running. Call reset first.")
        user = self._user
        acts = user.ground(self._actions[self._index(action)])
        if self.render_mode:
            self._lines.append(transcript.system_line(acts, self._tracker, self._corpus.database))
        self._tracker.hear_system(acts)
        user.listen(acts)
        observation = self._let_user_speak()
        self._turns += 1
        if not (user.satisfied or user.gave_up or self._turns == _MAX_TURNS):
            return observation, _TURN, False, False, {}
        # The deadline belongs to the task and has its penalty, so it terminates too.
        self._running = False
        if self.render_mode:
            failure = "Failure: the user gave up" if user.gave_up else "Failure: out of time"
            self._lines.append(f"{'Success' if user.satisfied else failure} at turn {self._turns}.")
        info = {"is_success": user.satisfied, "metrics": user.metrics()}
        return observation, _SUCCESS if user.satisfied else _FAILURE, True, False, info

    def render(self) -> str | None:
        return "".join(f"{line}\n" for line in self._lines) if self.render_mode else None

    def _let_user_speak(self) -> np.ndarray:
        acts = self._user.speak()
        if self.render_mode:
            self._lines.append(transcript.user_line(acts))
        self._tracker.hear_user(acts)
        return self._tracker.observation()

    def _index(self, action: Choice) -> int:
        try:
            if 0 <= (index := operator.index(action)) < len(self._actions):
                return index
        except TypeError:
            pass
        raise checks.refuse("The action", action, f"a whole number from 0 to {len(self._actions) - 1}")
