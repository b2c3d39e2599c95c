"""Trains rejax with the settings of a workload. It has a virtual environment of its own."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

_TOOLS = Path(__file__).parents[1]
# Iterations in one compiled call, which then lasts a few tenths of a second.
_AT_ONCE = {"DQN": 1024, "PPO": 32, "SAC": 64}
# The one unequal setting, and in rejax's favour: XLA copies the whole buffer in each step.
_BUFFER_SIZE = 2048


def interpreter() -> Path:
    """The Python of that environment, which is made on first use."""
    venv, wanted = _TOOLS.parent / ".venv-rejax", _TOOLS / "rejax.txt"
    python, stamp = venv / "bin/python", venv / wanted.name
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print(f"Installing rejax into {venv}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        stamp.write_text(wanted.read_text())
    return python


def _config(algorithm: str, settings: dict) -> dict:
    """The workload in rejax's words. What the workload leaves open has Stable-Baselines3's default."""
    config = {"num_envs": settings.get("n_envs", 1), "total_timesteps": settings["total_timesteps"]}
    if algorithm == "PPO":
        minibatches = settings["n_envs"] * settings["n_steps"] // settings["batch_size"]
        config |= {"num_steps": settings["n_steps"], "num_minibatches": minibatches, "num_epochs": settings["n_epochs"]}
        network = {"activation": "tanh", "hidden_layer_sizes": settings["net_arch"]}
        return config | {"ent_coef": 0.0, "max_grad_norm": 0.5, "agent_kwargs": network}
    config |= {
        "buffer_size": _BUFFER_SIZE,
        "batch_size": settings["batch_size"],
        "fill_buffer": settings["learning_starts"],
    }
    if algorithm == "SAC":
        return config | {"hidden_layer_sizes": settings["net_arch"], "polyak": 0.995}
    assert settings["net_arch"] == [64, 64], "which rejax's DQN fixes"
    config |= {"target_update_freq": settings["target_update_interval"], "ddqn": False, "learning_rate": 1e-4}
    config |= {"exploration_fraction": settings["exploration_fraction"], "max_grad_norm": 10.0}
    return config | {"agent_kwargs": {"activation": "relu"}}


def train(algorithm: str, env: str, settings: dict, seed: int, watch: Callable[[int, int], bool]) -> None:
    import jax
    import rejax

    learner = getattr(rejax, algorithm).create(env=env, **_config(algorithm, settings))

    def cycle(_: int, state: object) -> object:
        if steps := settings.get("train_freq", 1) - 1:  # rejax has no such setting, so these steps make no update
            state = jax.lax.fori_loop(0, steps, lambda _, s: learner.replace(num_epochs=0).train_iteration(s), state)
        return learner.train_iteration(state)

    advance = jax.jit(lambda state: jax.lax.fori_loop(0, _AT_ONCE[algorithm], cycle, state), donate_argnums=0)
    state = jax.tree.map(jax.numpy.array, learner.init_state(jax.random.PRNGKey(seed)))
    watch(0, 0)
    state = advance(state)  # the second call compiles too, since the first has fixed the types of Python numbers
    while True:
        state = jax.block_until_ready(advance(state))
        if watch(int(state.global_step), int((state.q_ts if algorithm == "DQN" else state.actor_ts).step)):
            return
