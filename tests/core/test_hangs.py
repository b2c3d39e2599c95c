"""An environment that hangs is named, and a second SIGTERM ends the command."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import rl_lightning as rl
from rl_lightning.core.collect import watchdog
from tests import toys
from tests.cli.common import LAST, TINY
from tests.conformance.cases import make
from tests.helpers import finish, fit, start


class Stalls(toys.Guess):
    """The copy that is seeded second stalls once in `method`, until a file says that it has been noticed."""

    def __init__(self, method=""):
        super().__init__()
        self.method = method

    def _stall(self, method):
        deadline = time.monotonic() + 60
        while method == self.method and self.second and not os.path.exists("noticed") and time.monotonic() < deadline:
            time.sleep(0.01)

    def reset(self, *, seed=None, options=None):
        if seed is not None and not hasattr(self, "second"):
            first = Path(f"seed{seed - 1}")
            Path(f"seed{seed}").touch()
            time.sleep(0.1)
            self.second = first.exists()
        self.second = getattr(self, "second", False)
        self._stall("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self._stall("step")
        return super().step(action)


@pytest.fixture
def lines(monkeypatch):
    def note(line):
        said.append(line)
        Path("noticed").touch()

    said = []
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr(watchdog, "warn", note)
    return said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_kwargs": {"method": "step"}}, f"training environment 1 of Stalls, at {__file__}, line"),
        ({"env_kwargs": {"method": "step"}, "vectorization_mode": "async"}, "training environment 1 of Stalls, in pro"),
        (
            {"env_kwargs": {"method": "reset"}, "vectorization_mode": "async"},
            "training environment 1 of Stalls, in pro",
        ),
        ({"eval_env_kwargs": {"method": "step"}}, "evaluation environment 1 of Stalls"),
    ],
)
def test_the_environment_that_hangs_is_named_and_the_run_goes_on_if_it_returns(settings, message, lines):
    assert fit(make("PPO", env=Stalls, **settings)).finished
    assert sum(message in line for line in lines) == 1


def test_a_ready_vector_is_named(lines):
    class Stuck(gym.vector.VectorWrapper):
        def step(self, actions):
            while not lines:
                time.sleep(0.01)
            return super().step(actions)

    env = Stuck(gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point"))
    fit(make("PPO", env=env, eval_episodes=0))
    assert "the training vector of CartPole" in lines[0]


def test_time_outside_an_environment_is_not_blamed_on_one(lines):
    fit(make("PPO"), max_steps=1, callbacks=[LambdaCallback(on_train_batch_start=lambda *_: time.sleep(1.5))])
    assert lines == []


def test_a_signal_that_a_launcher_doubles_still_saves():
    def twice(trainer, *args):
        for _ in range(2 * (trainer.global_step == 1)):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        fit(make("PPO"), callbacks=[LambdaCallback(on_train_batch_start=twice), ModelCheckpoint(".")])
    assert rl.load(next(Path().glob("interrupted-*"))).run.rounds == 2
    assert signal.set_wakeup_fd(-1) == -1


class Deadlocks(gym.Wrapper):
    """In native code, where no handler of Python's runs, once the run has a checkpoint."""

    def step(self, action):
        if os.path.exists(LAST):
            mutex, library = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            print("hanging", flush=True)
            for _ in range(2):
                library.pthread_mutex_lock(mutex)
        return self.env.step(action)


@pytest.mark.skipif(sys.platform != "linux", reason="locks a mutex of glibc")
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_second_sigterm_ends_the_command_and_its_workers(mode):
    options = [f"--model.wrappers=[{__name__}.Deadlocks]", f"--model.vectorization_mode={mode}"]
    process = start("-m", "rl_lightning", *TINY, *options, "--model.total_timesteps=1e6", "--run_folder=run")
    assert "hanging\n" in iter(process.stdout.readline, "")
    workers = psutil.Process(process.pid).children()
    process.terminate()
    time.sleep(1)
    process.terminate()
    assert "It was waiting for training environment 0 of CartPole-v1" in finish(process, 143, timeout=60)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, 3)[1])
    assert rl.load(LAST, trust=True).num_timesteps >= 100
