"""Trains one library on one workload, with its default logging. Runs in a child process."""

import sys
import tempfile
import time
from collections.abc import Callable

from benchmarks import rejax_peer

TENSOR_ENVS = {"CartPole-v1": "rl_lightning/TensorCartPole-v0", "Pendulum-v1": "rl_lightning/TensorPendulum-v0"}
WAITING = "WAITING"
Watcher = Callable[[int, int], bool]  # gets the steps and the updates so far, and says whether to stop
Actor = Callable[[object], object]


def train_ours(algorithm: str, env: str, settings: dict, seed: int, watcher_for: Callable, **trainer: str) -> None:
    import lightning as L

    import rl_lightning as rl

    L.seed_everything(seed)
    agent = getattr(rl, algorithm)(env, eval_episodes=0, **settings)
    watch = watcher_for(agent.act)

    class Watch(L.Callback):
        def on_train_start(self, trainer, agent):
            watch(0, 0)

        def on_train_batch_end(self, trainer, agent, *args):
            trainer.should_stop |= watch(agent.num_timesteps, agent.updaters[0].count)

    with tempfile.TemporaryDirectory() as root:  # TensorBoard, the progress bar and checkpoints are all on
        callbacks = [Watch(), rl.ProgressBar()]
        L.Trainer(devices=1, default_root_dir=root, callbacks=callbacks, **trainer).fit(agent)


def train_peer(
    library: str, algorithm: str, env: str, settings: dict, seed: int, accelerator: str, watcher_for: Callable
) -> None:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    settings = dict(settings)
    n_envs, total, widths = settings.pop("n_envs", 1), settings.pop("total_timesteps"), settings.pop("net_arch")
    for name, value in settings.items():
        if isinstance(value, list):
            settings[name] = lambda remaining, line=value: line[1] + (line[0] - line[1]) * remaining
    with tempfile.TemporaryDirectory() as root:
        envs = make_vec_env(env, n_envs, seed)
        model = getattr(__import__(library), algorithm)(
            "CnnPolicy" if len(envs.observation_space.shape) == 3 else "MlpPolicy",
            envs,
            policy_kwargs={"net_arch": widths},
            seed=seed,
            device="cuda" if accelerator != "cpu" else "cpu",
            tensorboard_log=root,
            **settings,
        )
        watch = watcher_for(lambda observation: model.predict(observation, deterministic=True)[0])
        # PPO counts its passes over a rollout.
        each = model.n_steps * n_envs // model.batch_size if algorithm == "PPO" else 1

        class Watch(BaseCallback):
            stop = False

            def _on_rollout_start(self):  # like ours, between one cycle's updates and the next one's steps
                self.stop = watch(model.num_timesteps, model._n_updates * each)

            def _on_step(self):
                return not self.stop

        model.learn(total, callback=Watch())


def train(
    contender: str, algorithm: str, env: str, settings: dict, seed: int, accelerator: str, watcher_for: Callable
) -> None:
    """`watcher_for(act)` makes the function that is called between cycles."""
    if contender in ("SB3", "SBX"):
        library = "stable_baselines3" if contender == "SB3" else "sbx"
        train_peer(library, algorithm, env, settings, seed, accelerator, watcher_for)
    elif contender == "rejax":
        rejax_peer.train(algorithm, env, settings, seed, watcher_for(None))
    else:
        settings = {**settings, "compile": {"eager": False, "default": "auto"}.get(contender, True)}
        env = TENSOR_ENVS[env] if contender == "tensor" else env
        precision = "bf16-mixed" if contender == "bf16" else "32-true"
        train_ours(algorithm, env, settings, seed, watcher_for, accelerator=accelerator, precision=precision)


class Stopwatch:
    """Measures steps per CPU-second and per second, for `seconds` after the first `warm_up` steps.

    With `turn_seconds`, it prints a line before each stretch of that length, and waits for one. That is not counted.
    """

    def __init__(self, warm_up: int, seconds: float, turn_seconds: float | None = None) -> None:
        self.warm_up, self.seconds, self.turn_seconds = warm_up, seconds, turn_seconds
        self.result: dict[str, float] = {}
        self._start: tuple[int, int] | None = None
        self._spent = self._spent_cpu = self._since = self._since_cpu = 0.0

    def __call__(self, steps: int, updates: int = 0) -> bool:
        now = time.time()
        self.result.setdefault("first_step_at", now)
        if steps < self.warm_up or "steps_per_second" in self.result:
            return steps >= self.warm_up
        if self._start is None:
            self._start, self.result["warm_up_seconds"] = (steps, updates), now - self.result["first_step_at"]
        elif now - self._since < (self.turn_seconds or self.seconds):
            return False
        else:
            self._spent += now - self._since
            self._spent_cpu += time.process_time() - self._since_cpu
        if self._spent >= self.seconds:
            taken = steps - self._start[0]
            self.result |= {"steps_per_cpu_second": taken / self._spent_cpu, "steps_per_second": taken / self._spent}
            self.result["updates_per_step"] = (updates - self._start[1]) / taken
            return True
        if self.turn_seconds:
            print(f"\n{WAITING}", flush=True)
            sys.stdin.readline()
        self._since, self._since_cpu = time.time(), time.process_time()
        return False
