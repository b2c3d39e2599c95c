"""`predict`: records an agent's or an expert's episodes as demonstrations."""

from typing import Any

import numpy as np

from rl_lightning import checks
from rl_lightning.core.agent import Agent
from rl_lightning.core.demonstrations import record_policy
from rl_lightning.core.experts import expert_policy
from rl_lightning.errors import SettingError
from rl_lightning.files import check_output
from rl_lightning.memory import minari_sets


def add_arguments(parser: Any) -> None:
    """Its own options."""
    parser.add_argument("--output", type=str, default="demonstrations.npz", help='A .npz file, or "minari:ID".')
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing file.")
    parser.add_argument("--expert", type=Any, help="Record this: a function's or class's import path, or a checkpoint.")


def _check_output(output: str, overwrite: bool) -> None:
    if output.startswith(minari_sets.PREFIX):
        minari_sets.check_new(output.removeprefix(minari_sets.PREFIX))
    else:
        check_output(output, (".npz",), overwrite)


def predict(agent: Agent, options: dict[str, Any]) -> None:
    """Record `--expert`; or else the checkpoint's policy; or else the config's expert."""
    output, seed = options["output"], int(options["seed_everything"])
    _check_output(output, options["overwrite"])
    expert = options["expert"] or (agent if options["ckpt_path"] else agent.hparams.get("expert"))
    if expert is None:
        raise SettingError("predict needs --ckpt_path, or --expert with --model.env or a --config.")
    policy, source = expert_policy(expert, agent.facts, agent.run.trusted), agent.eval_source()
    episodes = checks.count("episodes", 10 if options["episodes"] is None else options["episodes"])
    recorded = record_policy(policy, source, episodes, seed, options["deterministic"], agent.eval_max_steps)
    if output.startswith(minari_sets.PREFIX):
        with source.sample() as env:
            recorded.to_minari(output.removeprefix(minari_sets.PREFIX), env)
    else:
        recorded.save(output)
    scores = f"return {np.mean([episode.reward.sum() for episode in recorded]):.2f}"
    scores += "" if recorded.success is None else f", success {recorded.success.mean():.2f}"
    print(f"Recorded {episodes:,} episodes, {len(recorded.action):,} steps, from seed {seed} ({scores}) in {output}")
