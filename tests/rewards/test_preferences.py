"""Rewards from comparisons: the mathematics, the segments, the questions, and the answers' file."""

import json
import shlex
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.cli import main
from rl_lightning.rewards import ScriptedTeacher, formulas
from rl_lightning.rewards.segments import SegmentPool
from tests.helpers import assert_same, fit, weights

ASKING = {"n_queries": 24, "queries_per_round": 8, "query_timesteps": 64, "segment_length": 3, "net_arch": [8]}
ASKING |= {"learning_rate": 3e-2, "n_epochs": 8, "batch_size": 8}
DQN = {"net_arch": [16], "gamma": 0.5, "learning_rate": 1e-2, "target_update_interval": 20, "learning_starts": 24}


def learner(teacher=ScriptedTeacher, cls=rl.DQN, asking=None, **settings):
    L.seed_everything(0, verbose=False)
    own = DQN if cls is rl.DQN else {"n_steps": 32, "n_epochs": 2, "gamma": 0.5, "learning_rate": 1e-2}
    reward = rl.Preferences(teacher, **ASKING | (asking or {}))
    return cls("toys/Guess-v0", reward=reward, **own | {"total_timesteps": 256, "epoch_timesteps": 64} | settings)


def lines(path="preferences.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize(("label", "error_rate", "loss"), [(1, 0, 0.313262), (1, 0.1, 0.345378), (0.5, 0, 0.813262)])
def test_the_loss_has_its_known_values(label, error_rate, loss):
    left, right, label = torch.tensor([[3.0], [2.0], [label]])
    assert formulas.preference_loss(left, right, label, error_rate).item() == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_segments_are_consecutive_steps_of_one_episode(seed):
    rng, pool, time, episode = np.random.default_rng(seed), SegmentPool(4, 1000), np.zeros(3), np.arange(3.0)
    for _ in range(200):
        terminated, truncated = rng.random((2, 3)) < 0.08
        seen = np.stack([episode, time], 1)
        pool.add(Batch(observation=seen, action=time, reward=time, terminated=terminated, truncated=truncated))
        time, episode = (time + 1) * ~(terminated | truncated), episode + 3 * (terminated | truncated)
    assert {len(each.action) for each in pool.segments} == {1, 2, 3, 4}
    for each in pool.segments:
        assert (np.diff(each.observation, axis=0) == [0, 1]).all()
        assert len(each.action) == 4 or each.terminated or each.action[0] == 0


def test_the_scripted_teacher_errs_as_often_as_it_is_told_to():
    rng, teacher = np.random.default_rng(0), ScriptedTeacher(flip_probability=0.1)
    sides = [
        [Batch(observation=rng.random(2), action=np.zeros(1), reward=np.array([r])) for r in (1, 0)]
        for _ in range(2000)
    ]
    assert np.mean([teacher(*each) == "right" for each in sides]) == pytest.approx(0.1, abs=0.02)
    assert teacher(sides[0][0], sides[1][0]) == "tie"


@pytest.mark.parametrize("cls", [rl.DQN, rl.PPO])
def test_the_agent_follows_its_teacher_and_not_the_tasks_reward(cls):
    def contrary(left, right):
        return ScriptedTeacher()(right, left)

    result = fit(learner(contrary, cls, total_timesteps=800, epoch_timesteps=800)).evaluate(20)
    assert result["return"] < -0.9 * result["length"]
    assert len(lines()) == 24


def test_stored_rewards_follow_the_model():
    agent = fit(learner(asking={"env_weight": 0.5, "weight": 2}))
    steps = agent.memory.read(np.arange(256)).to(agent.device)
    assert set(steps.env_reward.tolist()) == {-1, 1}
    assert_same(steps.reward, 0.5 * steps.env_reward + 2 * agent.reward.score(steps).detach(), 1e-5)


def test_questions_are_those_that_the_ensemble_disagrees_on(monkeypatch):
    reward = learner().reward
    reward._round, opinions = 0, torch.tensor([[0, 0, 0, 5.0], [0, 0, 0, -5], [0, 0, 0, 0]])
    monkeypatch.setattr(reward.model, "sums", lambda segments: opinions)
    pairs = reward._most_disputed([Batch(observation=np.zeros((3, 2), np.float32), action=np.zeros(3))] * 4, 3)
    assert sorted(map(sorted, pairs)) == [[0, 3], [1, 3], [2, 3]]


def test_answers_survive_a_crash_and_are_not_asked_for_again():
    asked = []

    def teacher(left, right):
        if len(asked) == 13 and crashes:
            raise KeyError
        asked.append(left)
        return ScriptedTeacher()(left, right)

    crashes = False
    unbroken = weights(fit(learner(teacher), default_root_dir="unbroken"))
    asked, crashes = [], True
    with pytest.raises(KeyError):
        fit(learner(teacher), callbacks=[ModelCheckpoint(".", save_last=True)])
    assert len(lines()) == 13
    with Path("preferences.jsonl").open("a") as file:
        file.write('{"format_version":1,"id":"cut of')
    crashes = False
    resumed = fit(learner(teacher), ckpt_path="last.ckpt")
    assert len(asked) == len(resumed.reward.answers) == len(lines()) == 24
    fit(finished := learner(teacher), ckpt_path="last.ckpt")
    assert len(asked) == 24
    assert_same(weights(finished), weights(resumed))
    assert_same(weights(resumed), unbroken)


def test_a_file_of_earlier_answers_teaches_a_new_run_and_stays_as_it_is():
    fit(learner())
    before = Path("preferences.jsonl").read_bytes()
    Path("saved.jsonl").write_text("\n" + before.decode().replace('"left",', '"Left",'), "utf-16", newline="\r\n")
    agent = fit(learner("saved.jsonl", total_timesteps=600, epoch_timesteps=600))
    assert agent.evaluate(20)["success"] >= 0.9
    fit(learner(asking={"answers": "preferences.jsonl", "n_queries": 30}))
    assert Path("preferences.jsonl").read_bytes() == before
    assert len(lines("preferences-2.jsonl")) == 30


def test_joined_files_keep_all_their_answers():
    for length in (2, 3):
        fit(learner(asking={"segment_length": length}))
    Path("both.jsonl").write_text(Path("preferences.jsonl").read_text() + Path("preferences-2.jsonl").read_text())
    assert len(fit(learner("both.jsonl", total_timesteps=8)).reward.answers) == 48


def test_a_run_that_could_not_ask_says_so(caplog):
    fit(learner(total_timesteps=4))
    assert "ended with 0 of 24 answers" in caplog.text


SIDE = {"observation": [[1, 0]], "action": [1]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("left,right", "line 1: each line must be one JSON object"),
        ({"answer": "first"}, "line 1: the answer must be one of left, right, tie, skip"),
        ({"format_version": 2}, "format 2.*Upgrade"),
        ({"left": SIDE | {"observation": [[1, 0, 0]]}}, r"left observation has shape \(3,\)"),
        ({"right": SIDE | {"action": [2]}}, "right action 2.0 is outside"),
        ({"right": SIDE | {"action": [1, 1]}}, "an observation and an action for each of its steps"),
        ({"answer": "skip"}, "no answer to learn from"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(line, message):
    entry = line if isinstance(line, str) else json.dumps({"left": SIDE, "right": SIDE, "answer": "tie"} | line)
    Path("answers.jsonl").write_text(entry + "\n")
    with pytest.raises(rl.SettingError, match=message):
        fit(learner("answers.jsonl"))


def test_a_teacher_must_answer_in_words():
    with pytest.raises(rl.TrainingError, match='must return "left", "right", "tie" or "skip", not 1'):
        fit(learner(lambda left, right: 1))


def test_the_run_folder_has_the_answers_and_no_checkpoint_chosen_by_the_tasks_reward():
    options = "--model.total_timesteps 400 --model.reward.n_queries 4 --model.reward.n_epochs 1 --model.eval_episodes 1"
    main(shlex.split(f"fit --config sac/pendulum-preferences {options} --model.train_freq 50 --run_folder run"))
    assert len(lines("run/preferences.jsonl")) == 4
    assert [each.name for each in Path("run/checkpoints").iterdir()] == ["last.ckpt"]
    assert rl.load("run/checkpoints/last.ckpt").num_timesteps == 400
