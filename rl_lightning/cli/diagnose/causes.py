"""The faults that a run's curves give away. Each rule returns a hint, or `None`."""

from typing import NamedTuple

import numpy as np

from rl_lightning.cli.diagnose.history import History

_FEWEST_STEPS = 1000  # for a verdict on what a run has not seen
_LOW_ENTROPY, _LOW_STD = 0.02, 0.02  # in nats, and in actions that span [-1, 1]
_SMALLEST_INPUT, _LARGEST_INPUT = 0.01, 100.0
_SATURATED, _LARGEST_INPUT_IF_SATURATED = 0.8, 10.0  # a share of dead units, and the stricter limit that it sets
_LARGEST_REWARD, _LARGEST_VALUE_LOSS = 100, 1e4
_TIMES_THE_POSSIBLE = 5
_SMALLEST_KL, _LARGEST_KL, _RUINOUS_KL = 1e-5, 0.15, 2
_MOST_DEAD, _LARGEST_ENT_COEF = 0.9, 0.1


class Hint(NamedTuple):
    """A likely cause. `cause` names it for programs, `finding` gives the evidence, and `advice` what to try."""

    cause: str
    finding: str
    advice: str


def _no_updates(run: History) -> Hint | None:
    start, budget = run.number("learning_starts"), run.number("total_timesteps")
    if start is None or budget is None or start < budget or run.has_losses:
        return None
    finding = f"No update is ever made: learning_starts is {start:,.0f}, and the budget is {budget:,.0f} steps."
    return Hint("no updates", finding, "Try a lower --model.learning_starts, or a higher --model.total_timesteps.")


def _episodes_never_end(run: History) -> Hint | None:
    length = run.last("train/longest_running_episode") or 0
    if length < _FEWEST_STEPS or len(run.values("train/length", since=0.5)):
        return None
    return Hint(
        "episodes never end",
        f"Episodes never end: none did in the second half of the run, and one has lasted {length:,.0f} steps.",
        "Make step return terminated=True when the task is over, and add a time limit, such as "
        "wrappers=[partial(gymnasium.wrappers.TimeLimit, max_episode_steps=500)] or, for a registered environment, "
        "--model.env_kwargs.max_episode_steps 500.",
    )


def _no_reward(run: History) -> Hint | None:
    returns, success = (np.append(run.values(f"train/{x}"), run.values(f"eval/{x}")) for x in ("return", "success"))
    received = run.values("train/wrapped_return")
    if not run.learns_from_the_environment or run.steps < _FEWEST_STEPS or len(run.values("train/return")) < 3:
        return None
    if np.ptp(returns) == 0 and returns[0] <= 0 and not (len(received) and np.ptp(received)):
        finding = f"No reward was ever seen: every episode had a return of {returns[0]:g}, so no action looks better."
    elif len(success) and not success.any() and run.stalled:
        finding = "The reward for success was never seen: no episode succeeded, and the return has not improved."
    else:
        return None
    remedies = [
        ("curiosity", "a bonus for novelty (--model.curiosity RND)"),
        ("demonstrations", "a few demonstrations"),
        ("memory", "hindsight, if the task has goals (--model.memory.hindsight true)"),
        ("", "a larger budget, an easier task or a reward for partial progress"),
    ]
    return Hint("no reward", finding, f"First check that the reward can be reached. {run.offered(remedies)}")


def _misleading_reward(run: History) -> Hint | None:
    early, late = run.values("train/success", until=0.25), run.values("train/success", since=0.75)
    if not run.learns_from_the_environment or not len(late) or run.stalled:
        return None
    if np.count_nonzero(early) < 2 or early.mean() < 0.03 or late.mean() > early.mean() / 4:
        return None
    finding = f"The return has risen, while train/success fell from {early.mean():.2g} to {late.mean():.2g}."
    return Hint("reward misleads", finding, "Check the reward's sign, and whether failing earns more than succeeding.")


def _badly_scaled_inputs(run: History) -> Hint | None:
    scales = run.values("train/input_scale")
    scales = scales[-1:] if run.settings.get("normalize_observations") else scales  # whose statistics start empty
    is_saturated = (run.last("train/dead_units/policy") or 0) >= _SATURATED
    high = _LARGEST_INPUT_IF_SATURATED if is_saturated else _LARGEST_INPUT
    if not len(scales) or _SMALLEST_INPUT <= (scale := float(np.median(scales))) <= high or not scale:
        return None
    size = f"one entry is typically {scale:,.0f}" if scale > high else f"no entry is typically above {scale:.1g}"
    remedies = [("normalize_observations", "--model.normalize_observations true"), ("", "rescaled observations")]
    finding = f"The inputs are badly scaled: {size} in size, and networks learn best from numbers near 1."
    return Hint("inputs badly scaled", finding, run.offered(remedies))


def _badly_scaled_rewards(run: History) -> Hint | None:
    returns, lengths = run.received("train"), run.values("train/length")
    if run.settings.get("normalize_rewards") or not run.learns_from_the_environment:
        return None
    losses, explained = (run.values(name, since=0.5) for name in ("loss/value", "train/explained_variance"))
    if len(returns) == len(lengths) > 0 and (size := np.median(np.abs(returns) / lengths)) > _LARGEST_REWARD:
        evidence = f"they average {size:,.0f} a step, and networks learn best from numbers near 1"
    elif len(losses) and len(explained) and losses.min() > _LARGEST_VALUE_LOSS and explained.max() < 0.05:
        evidence = f"the critic's loss is {losses[-1]:,.0f}, and it explains nothing of the returns"
    else:
        return None
    remedies = [("normalize_rewards", "--model.normalize_rewards true"), ("", "smaller rewards")]
    return Hint("rewards badly scaled", f"The rewards are too large: {evidence}.", run.offered(remedies))


def _largest_possible_value(run: History) -> float | None:
    """Judged by the episodes so far, as if their rewards went on for ever. `None` where values count other rewards."""
    gamma, bounds = run.number("gamma"), []
    if gamma is None or gamma == 1 or not run.learns_from_the_environment or run.settings.get("curiosity"):
        return None
    for kind in ("train", "eval"):
        returns, lengths = run.received(kind), run.values(f"{kind}/length")
        if len(returns) == len(lengths) > 0:
            bounds.append((np.abs(returns) * np.maximum(1, 1 / (lengths * (1 - gamma)))).max())
    temperature, entropy = run.values("train/ent_coef"), run.values("train/entropy")
    bonus = np.abs(temperature * entropy).max() / (1 - gamma) if len(temperature) == len(entropy) > 0 else 0
    return max(*bounds, 1) + bonus if bounds else None


def _diverging_values(run: History) -> Hint | None:
    has_targets = len(run.values("train/q")) and not run.settings.get("normalize_rewards")
    name = "train/q" if has_targets else "value/predicted"
    values = np.abs(run.values(name))
    if not len(values):
        return None
    if (possible := _largest_possible_value(run)) is not None:
        if values[-1] <= _TIMES_THE_POSSIBLE * possible:
            return None
        evidence = f"though the rewards so far allow at most about {possible:,.0f}"
    elif values[-1] > max(10 * (halfway := values[len(values) // 2]), 1000):
        evidence = f"up from {halfway:.3g} halfway through the run"
    else:
        return None
    remedies = [
        ("learning_rate", "a lower --model.learning_rate"),
        ("target_update_interval", "a slower target network (a higher target_update_interval, or a lower tau)"),
        ("double", "--model.double true"),
        ("layer_norm", "--model.layer_norm true"),
    ]
    finding = f"The values are diverging: {name} has reached {run.last(name):.3g}, {evidence}."
    return Hint("values diverging", finding, run.offered(remedies))


def _collapsed_entropy(run: History) -> Hint | None:
    name, limit = ("train/std", _LOW_STD) if len(run.values("train/std")) else ("train/entropy", _LOW_ENTROPY)
    step = run.first_step_below(name, limit)
    if step is None or step > 0.75 * run.steps or "ent_coef" not in run.settings:
        return None
    if not run.stalled and not (run.solved is False and run.late_rise("train/return") is None):
        return None
    finding = (
        f"The policy's entropy has collapsed: {name} has been below {limit} since step {step:,}, so it stopped "
        "exploring before it had solved the task."
    )
    more = "--model.ent_coef auto" if "target_entropy" in run.settings else "a higher --model.ent_coef, such as 0.01"
    remedies = [("ent_coef", more), ("learning_rate", "a lower --model.learning_rate")]
    if name == "train/std":
        remedies.append(("log_std_init", "a higher --model.log_std_init"))
    return Hint("entropy collapsed", finding, run.offered(remedies))


def _entropy_bonus(run: History) -> Hint | None:
    weight, entropy = run.number("ent_coef") or 0, run.values("train/entropy")
    if weight <= _LARGEST_ENT_COEF or "target_entropy" in run.settings:  # SAC's temperature has another scale
        return None
    if len(entropy) < 3 or entropy[-1] < 0.95 * entropy[0]:
        return None
    finding = f"The policy stays random: ent_coef is {weight:g}, and train/entropy has not fallen."
    return Hint("entropy bonus too large", finding, run.offered([("", "a lower --model.ent_coef, such as 0.01")]))


def _large_updates(run: History) -> Hint | None:
    if not len(steps := run.values("train/approx_kl")):
        return None
    if (typical := np.median(steps)) > _LARGEST_KL:
        evidence = f"is typically {typical:.2g}"
    elif steps.max() > _RUINOUS_KL and run.stalled:  # after which the policy may be too saturated to move
        evidence = f"reached {steps.max():.3g}"
    else:
        return None
    remedies = [
        ("learning_rate", "a much lower --model.learning_rate"),
        ("n_epochs", "fewer --model.n_epochs"),
        ("target_kl", "--model.target_kl 0.03"),
    ]
    finding = f"The updates are too large: train/approx_kl {evidence}, where 0.01 to 0.03 is usual."
    return Hint("updates too large", finding, run.offered(remedies))


def _small_updates(run: History) -> Hint | None:
    if not len(steps := run.values("train/approx_kl")) or (typical := np.median(steps)) >= _SMALLEST_KL:
        return None
    if run.settings.get("critic_warmup_timesteps") or any(
        rule(run) for rule in (_badly_scaled_rewards, _large_updates, _entropy_bonus, _collapsed_entropy, _dead_units)
    ):
        return None  # each of which holds the policy still at any rate
    finding = f"The policy hardly changes: train/approx_kl is typically {typical:.2g}, where 0.01 to 0.03 is usual."
    return Hint("updates too small", finding, run.offered([("", "a much higher --model.learning_rate, such as 3e-4")]))


def _dead_units(run: History) -> Hint | None:
    share, network = max((run.last(f"train/dead_units/{name}") or 0, name) for name in ("policy", "critic"))
    if share < _MOST_DEAD or not run.stalled:
        return None
    remedies = [("learning_rate", "a much lower --model.learning_rate"), ("layer_norm", "--model.layer_norm true")]
    finding = f"In one layer of the {network}, {share:.0%} of the units are dead or saturated, and pass no gradient."
    return Hint("dead units", finding, run.offered(remedies))


def _still_improving(run: History) -> Hint | None:
    rise = run.late_rise("train/return")
    if rise is None or run.stalled or _misleading_reward(run) or run.steps < (run.number("total_timesteps") or np.inf):
        return None
    earlier, late = run.values("eval/return", until=0.75), run.values("eval/return", since=0.75)
    if len(earlier) and len(late) and late.max() <= earlier.max():  # only its exploration has died down
        return None
    success = run.values("train/success", since=0.75)
    fails = len(success) and success.mean() < 0.05
    doubt = " Hardly any episode succeeds yet, so check that the reward favours success." if fails else ""
    return Hint(
        "still improving",
        f"It was still improving when the budget ran out: train/return rose from {rise[0]:.4g} to {rise[1]:.4g} "
        f"in the last stretch.{doubt}",
        f"Try a larger budget. To train on, resume from last.ckpt with --model.total_timesteps {2 * run.steps}.",
    )


_RULES = (
    _no_updates,
    _episodes_never_end,
    _no_reward,
    _misleading_reward,
    _badly_scaled_inputs,
    _badly_scaled_rewards,
    _diverging_values,
    _large_updates,
    _small_updates,
    _entropy_bonus,
    _collapsed_entropy,
    _dead_units,
    _still_improving,
)


def hints_for(run: History) -> list[Hint]:
    """Causes come before their symptoms. A run that has solved its task needs no explanation."""
    return [] if run.solved else [hint for rule in _RULES if (hint := rule(run))]
