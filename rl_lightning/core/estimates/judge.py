"""All that logged episodes say about a policy, as scores and in words."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_lightning import checks
from rl_lightning.batch import Batch, named_leaves
from rl_lightning.core.collect import EnvFacts, EnvSource
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.data import log_spaces
from rl_lightning.core.data.demonstrations import open_demonstrations
from rl_lightning.core.data.experts import expert_policy, loaded
from rl_lightning.core.data.transitions import Transitions
from rl_lightning.core.estimates import choices, fitted_q
from rl_lightning.core.estimates.coverage import uncovered_share
from rl_lightning.core.estimates.importance import importance_sampling
from rl_lightning.errors import SettingError, warn
from rl_lightning.memory.logs.kinds import ACTION_NAMES, ActionType, Reading, folded, is_table
from rl_lightning.networks import NetworkPolicy, Policy
from rl_lightning.networks.observations import newest
from rl_lightning.networks.policy import outputs_for_acting
from rl_lightning.networks.preprocessing import Preprocessor, is_image

UPDATES = 4000
_T_975 = 2.776  # Student's, for the five members' four degrees of freedom
_MOST_UNCOVERED = 0.1
_FEWEST_EFFECTIVE = 10  # episodes, for importance sampling
_MOST_WHITENED, _LEAST_VARIANCE = 1024, 0.01
_WIDEST = 0.25  # of the margin, as a share of the value or of the log's, whichever is larger
_SLIGHT = 0.01  # the weight of what follows the cuts of episodes, below which it is left out


class Judge:
    """Scores a policy on some episodes. What depends on those alone is computed once."""

    def __init__(self, steps: Transitions, policy: Policy, gamma: float, updates: int = UPDATES, seed: int = 0) -> None:
        """`steps` must have each episode's last one. With no `updates`, no value is estimated."""
        self.steps, self.policy, self.gamma, self.updates, self.seed = steps, policy, gamma, updates, seed
        self.episode, self.time = steps.locate(np.arange(len(steps)))
        self.at = np.arange(len(steps)) + self.episode  # among `choices.moments`
        log, rows = steps.demonstrations, steps.rows(np.arange(len(steps)))
        self.action = np.concatenate([steps.read(piece, outcomes=False).action for piece in self._pieces()])
        self.reward = None if log.reward is None else log.reward[rows].astype(np.float64)
        self.probability = None if log.action_probability is None else log.action_probability[rows]
        self.last, self.ended = self.time == steps.length[self.episode] - 1, log.terminated[steps.episodes]
        unobserved = np.zeros(len(log), bool) if log.last_observed is None else ~log.last_observed
        self.known = ~(self.last & unobserved[steps.episodes][self.episode])  # whether the next observation is
        self._logged_value: float | None = None

    def _pieces(self) -> list[np.ndarray]:
        return np.split(np.arange(len(self.steps)), range(choices.ROWS_AT_ONCE, len(self.steps), choices.ROWS_AT_ONCE))

    def scores(self, deterministic: bool = True, value: bool = True) -> dict[str, float]:
        policy, rng = self.policy, np.random.default_rng(self.seed)
        with isolated_randomness():
            best = choices.actions_along(policy, self.steps, None)
            chosen = choices.choices_along(policy, self.steps, best, None if deterministic else rng)
        scores, state = self._agreement(best[self.at]), self._states()
        logged = choices.as_choices(policy, [self.action])
        scores["uncovered"] = uncovered_share(state[self.at], logged, chosen[self.at], rng)
        if self.reward is None:
            return scores
        scores["logged_return"] = float(self.reward.sum() / len(self.ended))
        if value and self.updates and self.known.any():
            weights = rng.exponential(size=(fitted_q.MEMBERS, len(self.ended)))  # the Bayesian bootstrap
            weights /= weights.mean(1, keepdims=True)
            first = self._fit(state, chosen, self.known, weights, self.at[self.time == 0])
            members = (first * weights).mean(1)
            mean, margin = float(members.mean()), _T_975 * float(members.std(ddof=1))
            scores |= {"value": mean, "value_low": mean - margin, "value_high": mean + margin}
            scores["logged_value"] = self._value_of_log(state, logged)
        if self.probability is not None and not self._unfit_for_sampling:
            ratio = chosen[self.at, self.action] / self.probability
            estimate, effective = importance_sampling(ratio, self.reward, self.steps.length, self.gamma)
            scores |= {"importance_value": estimate} if effective >= _FEWEST_EFFECTIVE else {}
            scores["effective_episodes"] = effective
        return scores

    @property
    def _cuts_matter(self) -> bool:
        """Whether enough of the discounted return lies beyond the cuts of truncated episodes."""
        return bool((self.gamma**self.steps.length * ~self.ended).mean() > _SLIGHT)

    @property
    def _unfit_for_sampling(self) -> str:
        reasons = {
            "it needs Discrete actions": not isinstance(self.policy.actions.space, spaces.Discrete),
            "some probabilities are above 1": self.probability is not None and self.probability.max() > 1,
            "it cannot see beyond the cuts of truncated episodes": self._cuts_matter,
        }
        return next(filter(reasons.get, reasons), "")

    def _agreement(self, best: np.ndarray) -> dict[str, float]:
        """How well the policy clones the log."""
        policy, scores = self.policy, {}
        each = [choices.log_probabilities(policy, self.steps.read(piece, outcomes=False)) for piece in self._pieces()]
        if isinstance(policy.actions.space, spaces.Box):
            squares = np.square(choices.as_choices(policy, [best])[:, 0] - self.action, dtype=np.float64).mean(0)
            scores["action_error"] = math.sqrt(squares.mean())
            # For a policy without a density: that of the Gaussian around its action that fits best.
            scores["log_likelihood"] = -0.5 * float(np.log(2 * math.pi * math.e * np.maximum(squares, 1e-12)).sum())
        elif (discrete := policy.actions.choices) is not None:
            same = (best == self.action).reshape(len(best), -1)[:, : discrete.sizes.size]
            scores["accuracy"] = float(same.all(-1).mean())
        if found := [piece for piece in each if piece is not None]:
            scores["log_likelihood"] = float(np.concatenate(found).mean(dtype=np.float64))
        return scores

    def _states(self) -> np.ndarray:
        """Each of `choices.moments` as a whitened vector. Images are seen through the policy's encoder."""
        policy, leaves = self.policy, self.policy.observations.leaves.values()
        seen = (self.steps.seen(*piece)[0] for piece in choices.in_pieces(self.steps))
        if type(policy) is NetworkPolicy and any(map(is_image, leaves)):
            encode = functools.partial(_features, policy)
            state = np.concatenate([outputs_for_acting(encode, policy.network, each) for each in seen])
        else:
            prepare = Preprocessor(policy.observations)
            prepared = (prepare(Batch(x=newest(each, policy.history)).to(torch.device("cpu")).x) for each in seen)
            state = np.concatenate(
                [torch.cat([x.flatten(1) for x in named_leaves(each).values()], 1).numpy() for each in prepared]
            )
        binary = ((state == 0) | (state == 1)).all(0)  # a rare flag would otherwise tower above the rest
        state -= state.mean(0, dtype=np.float64).astype(np.float32)
        deviation = state.std(0, dtype=np.float64)
        state /= np.where(binary | (deviation == 0), 1, deviation).astype(np.float32)
        state.clip(-10, 10, out=state)
        if state.shape[1] > _MOST_WHITENED:
            return state
        variances, axes = np.linalg.eigh(state.T @ state / len(state))
        return state @ (axes / np.sqrt(variances.clip(0) + _LEAST_VARIANCE)).astype(np.float32)

    def _fit(
        self, state: np.ndarray, chosen: np.ndarray, rows: np.ndarray, weights: np.ndarray, asked: np.ndarray
    ) -> np.ndarray:
        assert self.reward is not None
        fields = self.at, self.action, self.reward, self.last & self.ended[self.episode], self.episode
        steps = fitted_q.Steps(state, *(field[rows] for field in fields))
        return fitted_q.fit(steps, chosen, self.gamma, weights, asked, self.updates, self.seed)

    def _value_of_log(self, state: np.ndarray, logged: np.ndarray) -> float:
        """The log's discounted return. Like the policy's value, it goes on where an episode was cut."""
        if self._logged_value is None:
            assert self.reward is not None
            reward, discount, cut = self.reward.copy(), self.gamma**self.time, self.last & ~self.ended[self.episode]
            if self._cuts_matter and not cut.all():
                chosen = np.zeros((len(state), *logged.shape[1:]), np.float32)
                chosen[self.at] = logged
                weights = np.ones((fitted_q.MEMBERS, len(self.ended)))
                reward[cut] = self._fit(state, chosen, ~cut, weights, self.at[cut]).mean(0)
            self._logged_value = float(reward @ discount / len(self.ended))
        return self._logged_value

    def doubts(self, scores: Mapping[str, float]) -> list[str]:
        """Why the estimated value may be wrong."""
        found = []
        if scores["uncovered"] > _MOST_UNCOVERED:
            found.append(
                f"The policy leaves what the log covers: {scores['uncovered']:.0%} of its actions were never taken in "
                "similar states. Its estimated value is a guess there, and the interval does not show that."
            )
        size = max(abs(scores.get(name, 0)) for name in ("value", "logged_value"))
        if "value" in scores and scores["value_high"] - scores["value"] > _WIDEST * size:
            found.append(
                "The estimated value is uncertain: the episodes are few, or the policy leads to states that they lack."
            )
        if "value" in scores and self.gamma == 1 and not self.ended.any():
            found.append("With gamma 1, a value needs episodes that terminate, and none of these does. Lower gamma.")
        return found

    def report(self, scores: Mapping[str, float]) -> str:
        meanings = {
            "value": f"the policy's return with gamma {self.gamma:g}, by fitted Q evaluation; "
            f"95% interval {scores.get('value_low', 0):.4g} to {scores.get('value_high', 0):.4g}",
            "importance_value": "the same by importance sampling, "
            f"from {scores.get('effective_episodes', 0):,.0f} effective episodes",
            "logged_value": "the log's own, by the same measure",
            "logged_return": "the log's own, without a discount",
            "accuracy": "the share of the logged actions that the policy would take",
            "action_error": "its root mean squared distance from the logged actions, which span -1 to 1",
            "log_likelihood": "of a logged action",
            "uncovered": "the share of its actions that the log lacks in similar states",
        }
        lines = [f"eval/{name:17}{scores[name]:10.4g}  {text}" for name, text in meanings.items() if name in scores]
        if self.probability is not None and self.reward is not None and "importance_value" not in scores:
            why = self._unfit_for_sampling or "too few episodes agree with the policy"
            lines.append(f"Importance sampling is left out: {why}.")
        return "\n".join([f"On {len(self.ended):,} logged episodes of {len(self.steps):,} steps:", *lines])


def _features(policy: NetworkPolicy, observation: Any) -> torch.Tensor:
    return policy.network.features(policy.preprocess(observation)).float()


def _as_number(function: Callable[[Any], Any], words: list[str], observation: Any) -> Any:
    """A function may answer with one of a table's words."""
    action = function(observation)
    if isinstance(action, str) and folded(action) not in (known := list(map(folded, words))):
        raise SettingError(f"The policy's action {action!r} is none of the log's, which are {', '.join(words):.300}.")
    return known.index(folded(action)) if isinstance(action, str) else action


def judge_of(agent: Any, demonstrations: Any, reading: Reading, gamma: float | None, updates: int, seed: int) -> Judge:
    """For an agent, or a function of one observation, on a whole log."""
    facts: EnvFacts | None = getattr(agent, "facts", None)
    source = getattr(agent, "source", None) or EnvSource(None, optional=True)
    log = open_demonstrations(demonstrations, source, facts, reading)
    if facts is None:
        log = log_spaces.conform(log, facts := log_spaces.infer_facts(log, reading), reading)
        words = (facts.layout or {}).get(ACTION_NAMES)
        agent = functools.partial(_as_number, agent, words) if words and inspect.isroutine(agent) else agent
    policy = expert_policy(agent, facts)
    gamma = getattr(agent, "gamma", 0.99) if gamma is None else checks.fraction("gamma", gamma)
    return Judge(Transitions(log, policy, outcomes=False), policy, gamma, updates, seed)


def evaluate_offline(
    policy: Any,
    demonstrations: Any,
    *,
    gamma: float | None = None,
    deterministic: bool = True,
    updates: int = UPDATES,
    seed: int = 0,
    columns: Mapping[str, Any] | None = None,
    action_type: ActionType | None = None,
    action_names: Sequence[str] | None = None,
    trust: bool = False,
) -> dict[str, float]:
    """Scores such as "value", "logged_value" and "accuracy", from a log that the policy did not learn from.

    Args:
        policy: An agent, a checkpoint's path, or a function of one observation.
        demonstrations: The log, as an agent takes it.
        gamma: The discount. Default: the agent's, or else 0.99.
        deterministic: Judge the best action. If false, the policy samples, and a function is called several times.
        updates: Of fitted Q evaluation; 0 leaves that out.
        seed: Of the estimates.
        columns: A table's own names, as `Demonstrations.load` takes them.
        action_type: For a function, whether actions that are whole numbers are "discrete" or "continuous".
        action_names: The words of a table's actions, in the order of their numbers.
        trust: Allow a checkpoint to name code of its own.
    """
    updates, seed = checks.whole(0)("updates", updates), checks.whole(0)("seed", seed)
    agent, reading = loaded(policy, trust), Reading(columns, action_type, action_names)
    judge = judge_of(agent, demonstrations, reading_of(agent, reading, demonstrations), gamma, updates, seed)
    scores = judge.scores(deterministic)
    for doubt in judge.doubts(scores):
        warn(doubt)
    return scores


def reading_of(agent: Any, given: Reading, source: Any) -> Reading:
    """A table is read as the agent's own was, unless something else is given."""
    own = getattr(agent, "hparams", {}) if is_table(source) else {}
    return Reading(*(own.get(name) if value is None else value for name, value in given._asdict().items()))
