"""How often the host waits for the device, and the ranks for each other, once training is under way."""

from collections import Counter

import lightning as L
import pytest

import rl_lightning as rl
from tests.standin.device import events
from tests.standin.training import fit


class Counting(L.Callback):
    """Notes what happens from the end of each round to the end of the next."""

    def __init__(self, log, skipped):
        self.log_of_events, self.skipped, self.rounds, self.before = log, skipped, [], 0

    def on_train_batch_end(self, trainer, agent, *args):
        counts = [updater.count for updater in agent.updaters]
        kinds = Counter({"updates": counts[0], "optimiser steps": sum(counts)})
        kinds.subtract(self.before or {})
        self.before = {"updates": counts[0], "optimiser steps": sum(counts)}
        for (kind, _), count in self.log_of_events.items():
            kinds[kind] += count
        if trainer.global_step > self.skipped:
            self.rounds.append((kinds, dict(self.log_of_events)))
        self.log_of_events.clear()


def rounds_of(agent, ranks=1, skipped=2, counted=2):
    with events() as log:
        fit(agent, ranks=ranks, callbacks=[counting := Counting(log, skipped)], max_steps=skipped + counted)
    assert len(counting.rounds) == counted
    return counting.rounds


TASKS = {"DQN": "CartPole", "PPO": "CartPole", "SAC": "Pendulum"}
# So that a round takes a moment, and no epoch ends. All else is as it is by default.
BRIEF = {
    "DQN": {"learning_starts": 16, "round_timesteps": 32},
    "PPO": {"n_steps": 64, "n_epochs": 2, "round_timesteps": 64},
    "SAC": {"learning_starts": 4, "round_timesteps": 8},
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("name", TASKS)
def test_the_host_seldom_waits(name, tensors, compile, ranks, request, monkeypatch):
    monkeypatch.setattr("rl_lightning.core.compiling.kernel._RECHECK_GROWTH", 10**6)  # such checks become ever rarer
    env = f"rl_lightning/Tensor{TASKS[name]}-v0" if tensors else f"{TASKS[name]}-v1"
    brief = {} if request.config.getoption("--full") else BRIEF[name]
    agent = getattr(rl, name)(env, compile=compile, total_timesteps=10**7, **brief)
    monkeypatch.setattr("rl_lightning.core.bases.agent._LOGS_PER_EPOCH", 10**6)  # every round writes logs
    for counts, places in rounds_of(agent, ranks):
        print(dict(counts))
        bursts = 0 if tensors else 1 if name == "PPO" else counts["updates"]
        assert counts["updates"] > 0
        assert counts["wait"] == bursts + ranks, places
        assert counts["collective"] == (counts["optimiser steps"] + 1) * (ranks - 1), places
