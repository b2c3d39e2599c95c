"""Learned rewards: dialogue agents on the 998 test goals, reward models on the test pairs, and GAIL and AIRL."""

import argparse
import functools
import statistics
import time

import gymnasium as gym
import numpy as np

from benchmarks.common import print_table
from benchmarks.runs import Runs, add_parts, best, interval, listed, run_parts

DIALOGUE = "rl_lightning/Dialogue-v0"
EPISODES, FIRST_EPISODE_SEED = 100, 10_000
EARLY, SOLVED = 60_000, 0.92  # DQN is scored at this step, and stopped at this success on its training goals
TABLE_STEPS = {
    "dqn/dialogue-warmup": 30_000,
    "reinforce/dialogue": 10_000,
    "a2c/dialogue": 10_000,
    "ppo/dialogue": 10_000,
}
THREE, FIVE = (1, 2, 3), (1, 2, 3, 4, 5)


class DialogueRuns(Runs):
    def model(self, preset: str, seed: int = 1, **settings) -> dict:
        return self(preset, seed, lambda cli: best(cli).validate("env:test"), **settings)

    def clone(self, seed: int) -> dict:
        return self("bc/dialogue", seed, best_on_test_goals)


@functools.cache
def users(split: str, domain: str | None) -> list[gym.Env]:
    """An environment for each goal."""
    make = functools.partial(gym.make, DIALOGUE, split=split, domains=domain and [domain])
    return [make().unwrapped for _ in range(make().unwrapped.n_goals)]


def on_goals(policy, split: str = "test", domain: str | None = None) -> dict:
    """Each goal once, as `evaluate` plays them, but all at a time. `policy` is an agent, or a function."""
    act = getattr(policy, "act", lambda observations: [policy(each) for each in observations])
    envs, successes, turns = users(split, domain), 0, 0
    running = [(env, env.reset(seed=seed)[0]) for seed, env in enumerate(envs)]
    while running:
        actions = act(np.stack([observation for _, observation in running]))
        steps = [(env, env.step(action)) for (env, _), action in zip(running, actions, strict=True)]
        turns += len(steps)
        successes += sum(info.get("is_success", False) for _, (*_, info) in steps)
        running = [(env, observation) for env, (observation, _, ended, *_) in steps if not ended]
    return {"success": successes / len(envs), "turns": turns / len(envs)}


def best_on_test_goals(cli) -> dict:
    return on_goals(best(cli))


def reward(name: str, **init_args) -> dict:
    return {"class_path": f"rl_lightning.{name}", "init_args": init_args}


def simulator(runs: DialogueRuns) -> bool:
    from rl_lightning.envs.dialogue import RulePolicy

    env, rng = gym.make(DIALOGUE), np.random.default_rng(1)
    env.reset(seed=1)
    actions, start = rng.integers(300, size=30_000).tolist(), time.process_time()
    for action in actions:
        if env.step(action)[2]:
            env.reset()
    speed = len(actions) / (time.process_time() - start)
    scores = {"Random": on_goals(lambda _: rng.integers(300)), "`RulePolicy`": on_goals(RulePolicy())}
    print_table(
        ["Policy", "Success", "Turns"], [[k, f"{v['success']:.3f}", f"{v['turns']:.1f}"] for k, v in scores.items()]
    )
    print(f"{speed:,.0f} turns per CPU-second")
    return speed >= 20_000 and scores["`RulePolicy`"]["success"] >= 0.98


def models(runs: DialogueRuns) -> bool:
    from rl_lightning.rewards import compare

    bars = {"multi-level-gan/dialogue": 0.93, "offline-gan/dialogue": 0.82}
    made = {preset: runs.model(preset) for preset in bars}
    paths = dict(zip(("Multi-level", "Single-level"), (run["best"] for run in made.values()), strict=True))
    figures = compare(paths, "env:test", output=runs.out / "rewards.png")
    names = ["auc", "auc_shuffled", "mean_expert", "mean_random", "accuracy", "f1", "js_divergence"]
    print_table(
        ["Model", *names], [[model, *(f"{each[name]:.3f}" for name in names)] for model, each in figures.items()]
    )
    print(f"CPU seconds: {listed(list(made.values()), 'cpu_seconds', 0)}")
    return all(made[preset]["auc"] >= bar for preset, bar in bars.items())


def agents(runs: DialogueRuns) -> bool:
    def ppo(seed: int) -> dict:
        clone = runs.clone(seed)
        run = runs("ppo/dialogue", seed, best_on_test_goals, init_from=clone["best"])
        return run | {"cpu_seconds": run["cpu_seconds"] + clone["cpu_seconds"]}

    tasks = {
        "bc/dialogue": (0.95, runs.clone),
        "dqn/dialogue-warmup": (0.97, lambda seed: runs("dqn/dialogue-warmup", seed, best_on_test_goals)),
        "ppo/dialogue": (0.97, ppo),
    }
    rows, passed = [], True
    for preset, (bar, train) in tasks.items():
        each = [train(seed) for seed in THREE]
        passed &= all(run["success"] >= bar and run["cpu_seconds"] <= 120 for run in each)
        rows.append(
            [f"`{preset}`", bar, listed(each, "success"), listed(each, "turns", 1), listed(each, "cpu_seconds", 0)]
        )
    print_table(["Preset", "Bar", "Success by seed", "Turns", "CPU s"], rows)
    return passed


def from_scratch(runs: DialogueRuns, seed: int, model: dict | None, to_the_end: bool = True) -> dict:
    """DQN on the hand-crafted reward, or with a reward model's run."""
    from lightning.pytorch import Callback

    class Watch(Callback):
        def __init__(self) -> None:
            self.scores: dict[str, float] = {}

        def on_validation_end(self, trainer, agent) -> None:
            if agent.num_timesteps == EARLY:
                self.scores |= {
                    "early": on_goals(agent)["success"],
                    "hotel": on_goals(agent, domain="hotel")["success"],
                }
            if agent.num_timesteps >= EARLY:
                trainer.should_stop = not to_the_end or on_goals(agent, "train")["success"] >= SOLVED

    preset, settings = ("dqn/dialogue-multilevel", {"reward.model": model["best"]}) if model else ("dqn/dialogue", {})
    return runs(preset, seed, lambda cli: on_goals(cli.model), Watch(), eval_episodes=1, **settings)


def scratch(runs: DialogueRuns) -> bool:
    learned = [from_scratch(runs, seed, runs.model("multi-level-gan/dialogue")) for seed in FIVE]
    plain = [from_scratch(runs, seed, None) for seed in FIVE]
    rows = [
        [
            name,
            listed(each, "early"),
            interval([run["early"] for run in each]),
            listed(each, "steps", 0),
            listed(each, "success"),
        ]
        for name, each in (("`dqn/dialogue`", plain), ("`dqn/dialogue-multilevel`", learned))
    ]
    print_table(["Preset", f"Success at {EARLY:,}", "IQM", "Stopped at", "Success then"], rows)
    gains = [ours["early"] - theirs["early"] for ours, theirs in zip(learned, plain, strict=True)]
    print(f"Gain at {EARLY:,}: mean {statistics.mean(gains):.3f}, IQM {interval(gains)}")
    return statistics.mean(gains) >= 0.05 and all(run["success"] >= 0.9 for run in learned)


def imitation(runs: DialogueRuns) -> bool:
    from rl_lightning import record

    def mean_return(policy, env: str) -> dict:
        played = record(policy, env, episodes=EPISODES, seed=FIRST_EPISODE_SEED)
        return {"return": float(played.reward.sum() / EPISODES)}

    rows, passed = [], True
    for task, env, teacher in (("cartpole", "CartPole-v1", "cartpole-fast"), ("acrobot", "Acrobot-v1", "acrobot")):
        expert = runs(f"ppo/{teacher}", 1, lambda cli, env=env: mean_return(best(cli), env))
        space = gym.make(env).action_space
        space.seed(1)
        chance = mean_return(lambda _, space=space: space.sample(), env)["return"]
        for preset in (f"ppo/{task}-gail", f"ppo/{task}-airl"):
            # The last weights, since choosing the best would use the environment's reward.
            score = functools.partial(lambda cli, env: mean_return(cli.model, env), env=env)
            each = [runs(preset, seed, score, **{"reward.expert": expert["best"]}) for seed in THREE]
            each = [run | {"share": (run["return"] - chance) / (expert["return"] - chance)} for run in each]
            passed &= all(run["share"] >= 0.9 for run in each)
            scores = f"{chance:.0f}", f"{expert['return']:.0f}", listed(each, "return", 0), listed(each, "share", 2)
            rows.append([f"`{preset}`", *scores, listed(each, "cpu_seconds", 0)])
    print_table(["Preset", "Random", "Expert", "Return by seed", "Share of the way", "CPU s"], rows)
    return passed


def table(runs: DialogueRuns) -> bool:
    single, multi = (runs.model(f"{kind}/dialogue") for kind in ("offline-gan", "multi-level-gan"))
    rewards = {
        "Hand-crafted": "null",
        "Single-level": reward("FrozenReward", model=single["best"]),
        "Multi-level": reward("FrozenReward", model=multi["best"]),
        "Fine-tuned": reward("FineTunedReward", model=single["best"]),
        "GAIL": reward("GAIL", n_epochs=2),
        "AIRL": reward("AIRL", n_epochs=2),
    }

    def cell(preset: str, choice) -> str:
        def success(seed: int) -> float:
            start = {"compile": "true"} if "dqn" in preset else {"init_from": runs.clone(seed)["best"]}
            settings = {"reward": choice, "total_timesteps": TABLE_STEPS[preset], "eval_episodes": 0, **start}
            return runs(preset, seed, lambda cli: on_goals(cli.model), **settings)["success"]

        return interval([success(seed) for seed in THREE])

    rows = []
    for preset, steps in TABLE_STEPS.items():
        cells = [cell(preset, choice) for choice in list(rewards.values())[: 3 if "dqn" in preset else None]]
        rows.append([f"`{preset}`", f"{steps:,}", *cells])
    early = [[from_scratch(runs, s, model, model is not single) for s in THREE] for model in (None, single, multi)]
    rows.insert(0, ["`dqn/dialogue`", f"{EARLY:,}", *(interval([run["early"] for run in each]) for each in early)])
    print_table(["Preset", "Steps", *rewards], [row + ["Not run"] * (2 + len(rewards) - len(row)) for row in rows])
    return True


def transfer(runs: DialogueRuns) -> bool:
    blind = runs.model("multi-level-gan/dialogue", demonstrations="env:train,without_domain=hotel")
    choices = {"Hand-crafted": None, "Without hotels": blind, "With hotels": runs.model("multi-level-gan/dialogue")}
    rows = []
    for name, model in choices.items():
        each = [from_scratch(runs, seed, model, model is not blind) for seed in THREE]
        rows.append([name, listed(each, "hotel"), interval([run["hotel"] for run in each])])
    print_table(["Reward", "Success on hotel goals by seed", "IQM"], rows)
    return True


PARTS = {part.__name__: part for part in (simulator, models, agents, scratch, imitation, table, transfer)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, PARTS, DialogueRuns)
