"""`rl-lightning diagnose` on presets that learn, on all of which it should stay silent."""

import argparse
from pathlib import Path

from benchmarks import runs
from benchmarks.common import print_table

HEALTHY = {
    "general": "ppo/cartpole ppo/cartpole-fast dqn/cartpole a2c/cartpole reinforce/cartpole sac/pendulum td3/pendulum "
    "ddpg/pendulum dqn/acrobot ppo/acrobot dqn/taxi ppo/lunarlander sac/mountaincar-sde ppo/minigrid "
    "ppo/cartpole-no-velocity dqn/repeat-previous ppo/halfcheetah dqn/minatar-breakout",
    "families": "dqn/bitflip-her ddpg/fetchreach-her sac/fetchreach-her bc/fetchpick dagger/fetchpick bc/loan "
    "dagger/loan ppo/loan cmae/pass cmae/secret-room cmae/push-box q-learning/cliffwalking mappo/speaker-listener "
    "qmix/push-box-cmae ppo/cartpole-gail ppo/acrobot-airl sac/pendulum-gail sac/pendulum-preferences "
    "cql/cartpole-logs teleporter/diamonds4 meta-teleporter/diamonds4 bmps/hiring learned-search/grid "
    "bc/dialogue dqn/dialogue-warmup ppo/dialogue",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_parts(parser, HEALTHY)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="the rules were tuned on 100")


def _silent(trained: runs.Runs, presets: str, seeds: list[int]) -> bool:
    from rl_lightning import diagnose

    rows = []
    for preset in presets.split():
        for seed in seeds:
            hints = diagnose(Path(trained(preset, seed, lambda cli: {})["best"]).parents[1])
            rows.append([f"`{preset}`", str(seed), " ".join(hint.finding for hint in hints)])
    print_table(["Preset", "Seed", "Hints"], rows)
    return not any(row[-1] for row in rows)


def run(options: argparse.Namespace) -> bool:
    parts = {name: lambda trained, own=own: _silent(trained, own, options.seeds) for name, own in HEALTHY.items()}
    return runs.run_parts(options, parts)
