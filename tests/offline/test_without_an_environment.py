"""Training, resuming, testing and recommending from a log alone, and going on with an environment."""

import shlex
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.cli import main
from tests import toys
from tests.helpers import assert_same, fit, saved, weights
from tests.offline.logs import CLEAN, SMALL, frame, guesses

AGENTS = [(rl.IQL, False), (rl.IQL, True), (rl.CQL, False), (rl.TD3BC, True)]
SIGNS = np.float32([[-1, 0], [1, 0]])


def trained(cls, log, **settings):
    return fit(cls(demonstrations=log, **SMALL | {"total_updates": 200, "epoch_timesteps": 6400} | settings))


@pytest.mark.parametrize(("cls", "continuous"), AGENTS)
def test_learns_from_the_rewards_of_random_actions(cls, continuous):
    agent = trained(cls, guesses(continuous), eval_updates=400, eval_share=0.4)
    assert (
        rl.load(saved(agent), env="toys/Guess-v0", env_kwargs={"continuous": continuous}).evaluate(20)["success"] >= 0.9
    )
    scores = agent.trainer.callback_metrics
    assert scores["eval/value"] > scores["eval/logged_value"] + 0.5
    assert "eval/return" not in scores


def test_every_row_is_learned_from_held_out_or_accounted_for(capsys):
    log = guesses().assign(terminated=False)
    agent = trained(rl.CQL, log, total_updates=1, eval_updates=0)
    kept, held = len(agent.transitions), len(log) - len(agent.transitions) - 48
    said = capsys.readouterr().out
    assert f"60 episodes of {len(log)} steps. Learning from {kept} transitions" in said
    assert f"Evaluating on {held} steps of 12 other episodes. The remaining 48 steps have no next" in said
    assert "Observations: Box(2,)" in said
    steps = agent.transitions.read(np.arange(kept))
    assert (steps.observation[:, 1] != steps.next_observation[:, 1]).all()  # no stand-in is taken for what followed


def test_held_out_episodes_are_not_learned_from():
    log = guesses()
    first = trained(rl.CQL, log, total_updates=20, reward_scale=1, eval_updates=0)
    L.seed_everything(0, verbose=False)
    log.loc[~log.episode.isin(first.transitions.episodes), "reward"] += 5
    assert_same(weights(trained(rl.CQL, log, total_updates=20, reward_scale=1, eval_updates=0)), weights(first))


def test_a_stopped_run_resumes_exactly(caplog):
    guesses(True).to_csv("log.csv", index=False)
    settings = {"demonstrations": "log.csv", **SMALL, "total_updates": 30, "epoch_timesteps": 320, "eval_updates": 5}
    unbroken = weights(fit(rl.IQL(**settings)))
    L.seed_everything(0, verbose=False)
    saved(fit(rl.IQL(**settings), max_epochs=1))
    assert_same(weights(fit(rl.load("agent.ckpt"))), unbroken)
    assert "not exactly" not in caplog.text


def test_a_resume_on_a_changed_log_says_so(caplog):
    saved(trained(rl.CQL, guesses(), total_updates=2, eval_updates=0))
    fit(rl.load("agent.ckpt", demonstrations=guesses(), total_updates=3))
    assert "have changed" not in caplog.text
    fit(rl.load("agent.ckpt", demonstrations=guesses(episodes=61), total_updates=3))
    assert "have changed since the checkpoint" in caplog.text


def test_recommendations_keep_numbers_and_codes_as_they_were():
    Path("log.csv").write_text("id,lab_a,lab_b,action\n007,1,2,0\n008,2,1,50\n009,2,2,500\n")
    columns = {"observation": "lab_*", "terminated": True}
    agent = rl.BC(demonstrations="log.csv", columns=columns, action_type="discrete")
    advice = rl.recommend(agent, "log.csv")
    assert advice.id.tolist() == ["007", "008", "009"]
    assert advice.recommended_action.tolist() == [[0, 50, 500][i] for i in agent.act([[1, 2], [2, 1], [2, 2]])]
    with pytest.raises(rl.SettingError, match="learned from the observation entries"):
        rl.recommend(agent, pd.DataFrame({"lab_c": [1], "lab_a": [1]}))


def test_a_row_far_outside_the_log_gets_a_warning(caplog):
    agent = trained(rl.IQL, guesses(), total_updates=1, eval_episodes=0)
    rl.recommend(agent, guesses(seed=100))
    assert "standard deviations" not in caplog.text
    Path("new.csv").write_text("obs_0,obs_1\n1,0.5\n1,90\n")
    rl.recommend(agent, "new.csv")
    assert "row 3: the value 90 is more than 10 standard deviations" in caplog.text


def test_an_environment_is_told_how_the_words_are_numbered(caplog):
    saved(trained(rl.CQL, guesses(words=True), total_updates=1, eval_episodes=0))
    for use in (
        partial(rl.load, "agent.ckpt", env="toys/Guess-v0"),
        partial(rl.DQN, "toys/Guess-v0", init_from="agent.ckpt"),
    ):
        caplog.clear()
        use()
        assert "actions from 0 up are minus, plus" in caplog.text


def test_cloning_a_table_standardises_it_and_scores_held_out_episodes():
    log = frame(rl.record(toys.guess_expert, "toys/Guess-v0", episodes=40))
    log["obs_0"] = 1e4 + log.obs_0
    agent = fit(rl.BC(demonstrations=log.drop(columns="reward"), **SMALL), max_epochs=10)
    assert agent.last_evaluation.keys() == {"accuracy", "log_likelihood", "uncovered"}
    assert agent.last_evaluation["accuracy"] == 1
    assert rl.load(saved(agent)).act([1e4 + 1, 0]) == 1


@pytest.mark.parametrize(
    ("cls", "online", "continuous"),
    [(rl.IQL, rl.SAC, True), (rl.IQL, rl.PPO, False), (rl.CQL, rl.DQN, False), (rl.TD3BC, rl.TD3, True)],
)
def test_init_from_carries_the_policy_and_its_values_into_online_training(cls, online, continuous):
    log = guesses(continuous)
    log["reward"] *= 10
    log["action"] *= 0.5 if continuous else 1  # fewer than the environment has
    agent = trained(cls, log, eval_episodes=0, gamma=0, total_updates=300)
    settings = {"env_kwargs": {"continuous": continuous}, "total_timesteps": 128, "eval_episodes": 1}
    follower = online(
        "toys/Guess-v0", init_from=saved(agent), **settings | ({"n_steps": 64} if online is rl.PPO else {})
    )
    np.testing.assert_allclose(follower.act(SIGNS), agent.act(SIGNS), atol=1e-5)
    seen = follower.policy.preprocess(torch.tensor(SIGNS))
    if online is rl.DQN:
        assert follower.policy.network(seen)[1, 1].item() == pytest.approx(10, abs=6)
    elif continuous:
        assert follower.critics(seen, torch.full((2, 1), 0.5))[0].tolist() == pytest.approx([-5, 5], abs=1)
    assert rl.load(saved(fit(follower), "online.ckpt")).evaluate(1)["length"] > 0


def test_words_need_their_order_where_an_environment_numbers_the_actions():
    log = guesses(words=True)
    with pytest.raises(rl.SettingError, match="action 'minus'.*action_names"):
        fit(rl.CQL("toys/Guess-v0", demonstrations=log))
    log["action"] = log.action.replace("minus", "subtract")
    agent = trained(rl.CQL, log, env="toys/Guess-v0", action_names=["subtract", "plus"])
    assert agent.evaluate(10)["success"] >= 0.9


def test_an_environment_gives_a_tables_columns_their_shape():
    log = pd.DataFrame({"obs": [0, 4, 8], "action": [1.0, 1.0, 2.0], "reward": 0, "terminated": [0, 0, 1]})
    agent = trained(rl.IQL, log, env="FrozenLake-v1", total_updates=2, eval_episodes=0)
    assert agent.transitions.read(np.arange(3)).observation.tolist() == [0, 4, 8]


def test_a_replay_agent_takes_a_table_without_the_rows_that_lead_nowhere():
    log = guesses().assign(terminated=False)
    agent = fit(rl.DQN("toys/Guess-v0", demonstrations=log, total_timesteps=4, eval_episodes=0))
    assert len(agent.memory) == len(log) - 60 + 4


def test_actions_in_other_units_than_the_environments_are_warned_of(caplog):
    log = guesses(continuous=True).assign(action=lambda table: 50 + table.action)
    trained(rl.TD3BC, log, env="toys/Guess-v0", env_kwargs={"continuous": True}, total_updates=1)
    assert "100% of the logged actions lie outside Box(-1.0, 1.0" in caplog.text


def test_minari_states_the_spaces(monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rl.record(lambda observation: [0.5], "Pendulum-v1", episodes=2).to_minari("swing-v0", "Pendulum-v1")
    agent = trained(rl.TD3BC, "minari:swing-v0", total_updates=2, eval_updates=0)
    assert agent.action_space == gym.make("Pendulum-v1").action_space


def test_a_checkpoints_replay_is_a_log():
    source = fit(rl.DQN("toys/Guess-v0", n_envs=3, total_timesteps=120, buffer_size=90, eval_episodes=0))
    steps = rl.CQL(demonstrations=saved(source), eval_episodes=0).transitions.read(np.arange(90))
    stored = source.memory.latest(30).take(np.arange(90).reshape(30, 3).T.ravel())
    for name in ("observation", "action", "reward", "next_observation", "terminated"):
        np.testing.assert_array_equal(steps[name], stored[name])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.IQL(), "needs demonstrations"),
        (lambda: rl.TD3BC(demonstrations=guesses()), "cannot take actions in Discrete"),
        (lambda: rl.IQL(demonstrations=guesses(), normalize_rewards=True), "give reward_scale"),
        (lambda: rl.IQL(demonstrations=guesses(), curiosity=rl.RND()), "a bonus has no effect"),
        (lambda: fit(rl.IQL(demonstrations=guesses().drop(columns="reward"))), "log has none.*use BC"),
        (lambda: rl.IQL(demonstrations=guesses()).evaluate(), "has no environment.*evaluate_offline"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(rl.SettingError, match=message):
        make()


def run(command):
    main(shlex.split(command))


def test_the_command_line_fits_tests_and_recommends_with_a_tables_own_names(capsys):
    names = {"episode": "Customer", "obs_0": "Sign", "obs_1": "Noise", "action": "Offer"}
    for file, seed in (("logs.csv", 0), ("later.csv", 100)):
        guesses(words=True, seed=seed).rename(columns=names).to_csv(file, sep=";", decimal=",", index=False)
    columns = "{episode: customer, observation: [sign, noise], action: offer}"
    small = " ".join(f"--model.{name}={str(value).replace(' ', '')}" for name, value in SMALL.items())
    run(
        f"fit --model IQL --model.demonstrations logs.csv --model.columns '{columns}' {small} --run_folder run "
        "--model.total_updates 200 --model.epoch_timesteps 3200"
    )
    said = capsys.readouterr().out
    for words in (
        "0 = minus, 1 = plus",
        "entries sign, noise",
        "eval/value",
        "95% interval",
        "Best checkpoint (eval/value",
    ):
        assert words in said
    run("test --ckpt_path run/checkpoints/last.ckpt")
    assert "On 12 logged episodes" in capsys.readouterr().out
    run("test --ckpt_path run/checkpoints/best.ckpt --demonstrations later.csv")
    assert "On 60 logged episodes" in capsys.readouterr().out
    Path("new.csv").write_text("Id;Noise;Sign;Note\n007;0,5;-1;=1+1\n\n008;0,25;1;\n")
    run("predict --ckpt_path run/checkpoints/best.ckpt --demonstrations new.csv --output advice.csv")
    assert (
        Path("advice.csv").read_text()
        == "Id;Noise;Sign;Note;recommended_action\n007;0,5;-1;'=1+1;minus\n008;0,25;1;;plus\n"
    )
    assert "2 rows in advice.csv. 1 empty" in capsys.readouterr().out


def test_a_log_of_one_episode_trains_with_one_warning(caplog):
    guesses().assign(episode=1, terminated=False, truncated=False).to_csv("log.csv", index=False)
    run("fit --model BC --model.demonstrations log.csv --trainer.max_epochs 3")
    assert caplog.text.count("only episode cannot be held out") == 1
    assert "best.ckpt" not in caplog.text


def test_any_agent_is_tested_on_a_log(capsys):
    saved(fit(rl.SAC("Pendulum-v1", total_timesteps=4, net_arch=[4], eval_episodes=0)))
    frame(rl.record(lambda observation: [0.5], "Pendulum-v1", episodes=1)).drop(columns="reward").to_csv("log.csv")
    run("test --ckpt_path agent.ckpt --demonstrations log.csv")
    assert "eval/action_error" in capsys.readouterr().out


def test_a_later_table_is_matched_by_names_not_by_places():
    Path("log.csv").write_text(CLEAN.replace("obs_0,obs_1", "obs_age,obs_pulse"))
    agent, table = rl.BC(demonstrations="log.csv"), pd.read_csv("log.csv")
    assert agent.action_space == spaces.Discrete(3)
    later = table[table.episode == "b"]  # which lacks the first word
    scores = [rl.evaluate_offline(agent, each, updates=0) for each in (later, later.iloc[:, ::-1])]
    logits = agent.policy.outputs(torch.tensor([[3.5, 4], [4.5, 5]])).log_softmax(-1)
    assert scores[0] == scores[1]
    assert scores[0]["log_likelihood"] == pytest.approx((logits[0, 1] + logits[1, 2]).item() / 2)
    with pytest.raises(rl.SettingError, match="learned from the observation entries"):
        rl.recommend(agent, table.rename(columns={"obs_age": "obs_height"}))
    with pytest.raises(rl.SettingError, match="row 4: 'action' has 'jump', and needs one of the actions left, right"):
        rl.evaluate_offline(agent, table.replace("wait", "jump"))
