"""What every agent gets from a stock Trainer."""

import csv
import math
import warnings
from datetime import timedelta
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader, IterableDataset

import rl_lightning as rl
from rl_lightning.core.data.demonstrations import record_policy
from tests.conformance.cases import BUDGET, CASES, EPOCH, LONGEST_CYCLE, cycle_ends, having, make, sampled, stored
from tests.helpers import assert_same, fit, saved, weights


@pytest.fixture(params=CASES)
def name(request):
    return request.param


def test_a_case_declares_gradients_exactly_if_its_agent_has_updaters(name):
    assert CASES[name].has_gradients == hasattr(CASES[name].cls, "make_updater")


def test_dataloader_advances_one_round_at_a_time(name):
    agent = make(name)
    loader = agent.train_dataloader()
    rounds = iter(loader)
    assert isinstance(loader.dataset, IterableDataset)
    assert agent.num_timesteps == 0
    next(rounds)
    assert agent.num_timesteps in cycle_ends(name, 1 if CASES[name].whole_episodes else agent.timesteps_per_round)


@pytest.mark.parametrize("name", having("steps_env"))
def test_dataloader_steps_the_environment_and_each_step_is_stored(name):
    agent = make(name)
    next(iter(agent.train_dataloader()))
    assert stored(agent) == agent.num_timesteps > 0


def test_learns_a_toy_task(name):
    task = CASES[name].own_task
    agent = fit(make(name, total_timesteps=1200, epoch_timesteps=1200, **(task.settings if task else {})))
    if task:
        untrained, trained = (each.evaluate(task.episodes, seed=5)["return"] for each in (make(name), agent))
        assert untrained < task.bar < trained
    else:
        result = agent.evaluate(episodes=30, seed=5)
        assert result["success"] > 0.9
        assert result["return"] > 0.6 * result["length"]


def test_bare_trainer_stops_at_the_budget_without_warnings(name):
    agent, trainer = make(name, total_timesteps=201), L.Trainer(accelerator="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(agent)
    assert [
        str(w.message) for w in caught if w.category is not DeprecationWarning and "GPU" not in str(w.message)
    ] == []
    assert 201 <= agent.num_timesteps < 201 + agent.timesteps_per_cycle
    assert trainer.max_epochs == -1
    span = agent.timesteps_per_round
    if CASES[name].whole_episodes:  # an epoch's last episode runs into the next epoch, which then needs fewer rounds
        assert (201 - 201 // EPOCH * LONGEST_CYCLE) / span <= trainer.global_step <= math.ceil(201 / span)
    else:
        assert trainer.global_step == agent.num_timesteps // span
    assert rl.load(trainer.checkpoint_callback.best_model_path, trust=True).num_timesteps == agent.num_timesteps


@pytest.mark.parametrize("name", sampled(CASES))
def test_checkpoint_cadence_and_each_file_resumes_exactly(name):
    saver = ModelCheckpoint("kept", every_n_train_steps=4, save_top_k=-1, save_last=True)
    agent = fit(make(name), callbacks=[saver])
    files = sorted(Path("kept").glob("epoch*.ckpt"))
    assert len(files) == agent.trainer.global_step // 4 > 2
    assert torch.load("kept/last.ckpt", weights_only=True)["rl_lightning"]["num_timesteps"] == BUDGET
    for file in files[:: len(files) // 3]:
        assert_same(weights(fit(make(name, seed=1), ckpt_path=file)), weights(agent))
    assert_same(weights(fit(rl.load(files[1], trust=True))), weights(agent))


def test_logs_and_evaluations_follow_environment_steps(name):
    logger = CSVLogger(".")
    fit(make(name, epoch_timesteps=100), logger=logger)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row, due in zip([row for row in rows if row["eval/return"]], (100, 200, BUDGET), strict=True):
        assert int(row["step"]) in cycle_ends(name, due)
    assert {key.partition("/")[0] for key in rows[0]} <= {"train", "eval", "value", "loss", "time", "step"}
    if CASES[name].steps_env:
        assert any(row["train/return"] and row["train/success"] for row in rows)
    else:  # it logs how training goes, but has no training episodes that could succeed
        assert any(value for row in rows for key, value in row.items() if key.startswith("train/"))
        assert "train/success" not in rows[0]


def test_the_end_is_saved_even_between_checkpoint_intervals(name):
    fit(make(name), callbacks=[ModelCheckpoint(".", every_n_train_steps=13, save_last=True)])
    assert rl.load("last.ckpt", trust=True).num_timesteps == BUDGET


def test_trainer_test_returns_the_scores(name):
    agent = make(name)
    (scores,) = L.Trainer(accelerator="cpu", logger=False).test(agent)
    assert scores["eval/return"] == pytest.approx(agent.evaluate(2)["return"])


def test_early_stopping(name):
    stopper = EarlyStopping("eval/return", mode="max", stopping_threshold=-1e9)
    assert fit(make(name), callbacks=[stopper]).num_timesteps in cycle_ends(name, EPOCH)


def test_max_time(name):
    agent = fit(make(name, total_timesteps=10**9, compile=False), max_time=timedelta(seconds=0.2))
    assert 0 < agent.num_timesteps < 10**9


@pytest.mark.parametrize("name", sampled(CASES))
def test_only_the_seed_decides_the_result(name):
    plain = weights(fit(make(name)))
    busy = LambdaCallback(on_train_batch_end=lambda _, agent, *args: agent.evaluate(1, deterministic=False))
    assert_same(
        weights(fit(make(name, round_timesteps=64, epoch_timesteps=40, eval_episodes=0), callbacks=[busy])), plain
    )
    assert_same(weights(fit(fit(make(name), max_steps=3))), plain)
    with pytest.raises(AssertionError):
        assert_same(weights(fit(make(name, seed=1))), plain)


def test_loaded_agent_acts_alike_and_evaluation_changes_nothing(name):
    agent = fit(make(name))
    loaded, before = rl.load(saved(agent), trust=True), weights(agent)
    agent.observation_space.seed(0)
    observations = [agent.observation_space.sample() for _ in range(20)]
    masks = np.ones((20, agent.action_space.n)) if CASES[name].needs_mask else None
    np.testing.assert_equal(loaded.act(observations, action_mask=masks), agent.act(observations, action_mask=masks))
    single = {"action_mask": None if masks is None else masks[0], "episode_start": True, "deterministic": False}
    assert agent.action_space.contains(loaded.act(observations[0], **single))
    assert loaded.evaluate(3, seed=1) == agent.evaluate(3, seed=1)
    assert_same(weights(agent), before)


def test_is_judged_on_a_log_of_its_own_episodes(name):
    agent = make(name)
    log = record_policy(agent.policy, agent.eval_source(), 4, 0, True, 10)
    scores = rl.evaluate_offline(agent, log, updates=2)
    assert (scores.get("accuracy", 1), scores.get("action_error", 0)) == pytest.approx((1, 0), abs=1e-5)
    assert scores["logged_return"] == pytest.approx(log.reward.sum() / 4)
    assert scores["value_low"] <= scores["value"] <= scores["value_high"]


@pytest.mark.parametrize("name", having("needs_mask"))
def test_acting_without_a_needed_mask_is_refused(name):
    agent = make(name)
    with pytest.raises(rl.SettingError, match="action_mask"):
        agent.act(agent.observation_space.sample())


def test_init_from_takes_the_policy_and_starts_a_new_run(name):
    source = fit(make(name))
    agent = make(name, seed=1, init_from=saved(source))
    assert agent.num_timesteps == 0
    assert_same(agent.policy.state_dict(), source.policy.state_dict())
    saved(fit(agent), "second.ckpt")
    Path("agent.ckpt").unlink()
    assert rl.load("second.ckpt", trust=True).num_timesteps == BUDGET


@pytest.mark.parametrize("name", having("steps_env"))
def test_init_from_leaves_the_stored_steps_behind(name):
    source = fit(make(name), max_epochs=1)
    assert stored(source) > 0
    assert stored(make(name, seed=1, init_from=saved(source))) == 0


def test_dataloader_workers_are_refused(name):
    agent = make(name)
    with pytest.raises(rl.SettingError, match="vector environments"):
        L.Trainer(logger=False).fit(agent, DataLoader(agent.train_dataloader().dataset, batch_size=None, num_workers=1))
    assert agent.num_timesteps == 0


def test_diagnostics_fit_every_agent_and_change_no_weight(name, caplog):
    agent = fit(make(name), logger=TensorBoardLogger("logs"))
    assert "cannot be logged" not in caplog.text
    assert_same(weights(agent), weights(fit(make(name))))
    logged = agent.trainer.callback_metrics
    assert logged["time/evaluating_seconds"] > 0
    assert logged["time/updating_seconds"] > 0
    assert {f"train/grad_norm/{each.name}" for each in getattr(agent, "updaters", ())} <= logged.keys()
