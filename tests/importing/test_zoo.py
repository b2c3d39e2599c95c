import inspect
from pathlib import Path

import pytest
import yaml

import rl_lightning as rl
from rl_lightning import settings
from rl_lightning.cli import main
from tests.helpers import ROOT

ENTRIES = """
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
Pendulum-v0: &usual
  n_timesteps: !!float 64
  policy: 'MlpPolicy'
  gamma: 0.9
  learning_rate: lin_2e-3
  normalize: "dict(norm_obs=True, norm_reward=False)"
  policy_kwargs: "dict(
      activation_fn=nn.ELU, net_arch=dict(pi=[8], qf=[4, 4]), use_expln=True,
      features_extractor_class=open('mark', 'w'))"
Pendulum-v1:
  <<: *usual
  learning_starts: 32
  train_freq: [1, "episode"]
  noise_type: 'ornstein-uhlenbeck'
  noise_std: 0.3
  frame_stack: 2
  env_wrapper:
    - gymnasium.wrappers.time_limit.TimeLimit:
        max_episode_steps: 20
    - sb3_contrib.common.wrappers.TimeFeatureWrapper
"""


def imported(name, env, *options, text=ENTRIES):
    Path(name).write_text(text)
    main(["import", name, "--env", env, *options])
    return yaml.safe_load(Path("config.yaml").read_text())["model"]


def test_an_entry_becomes_a_config_that_trains_with_a_line_for_each_gap(caplog):
    imported("td3.yml", "Pendulum-v1")
    gaps = ["env_wrapper", "features_extractor_class", "train_freq", "use_expln"]
    assert sorted(note.partition(":")[0] for note in caplog.messages) == gaps
    assert all(f"# {note}\n" in Path("config.yaml").read_text() for note in caplog.messages)
    assert not Path("mark").exists()
    main(["fit", "--config=config.yaml", "--model.eval_episodes=1"])
    agent = rl.load("lightning_logs/version_0/checkpoints/last.ckpt")
    assert (type(agent), agent.num_timesteps, agent.gamma) == (rl.TD3, 64, 0.9)
    assert (agent.net_arch, agent.critic_net_arch, agent.activation) == ([8], [4, 4], "elu")
    assert (agent.optimization.learning_rate, agent.observation_space.shape) == ((2e-3, 0), (2, 3))
    assert (agent.normalize_observations, agent.reward_scaler) == (True, None)
    assert (type(agent.action_noise), agent.action_noise.sigma) == (rl.OrnsteinUhlenbeckNoise, 0.3)


def test_defaults_that_differ_are_written_out():
    chosen = imported("mine.yml", "ALE/Pong-v5", "--algorithm=ppo")["init_args"]
    assert (chosen["net_arch"], chosen["share_features_extractor"]) == ([], True)
    names = [each["class_path"].rpartition(".")[2] for each in chosen["wrappers"]]
    assert (names, chosen["env_kwargs"]) == (
        ["AtariPreprocessing", "ClipReward", "FrameStackObservation"],
        {"frameskip": 1},
    )
    silent = imported("ddpg.yml", "Other-v0", "--entry=Pendulum-v0", "--overwrite")["init_args"]
    assert (silent["env"], silent["action_noise"]["init_args"]) == ("Other-v0", {"sigma": 0})


def test_only_a_switch_that_is_not_as_here_gets_a_line(caplog):
    own = "dict(normalize_images=False, use_expln=False, clip_mean=0.0)"
    text = f"default: {{policy: Own, use_sde: false, policy_kwargs: '{own}'}}"
    imported("td3.yml", "Pendulum-v1", text=text)
    assert [note.partition(":")[0] for note in caplog.messages] == ["policy", "normalize_images", "clip_mean"]


def test_recurrence_and_hindsight_become_parts():
    text = "default: {policy: MlpLstmPolicy, policy_kwargs: 'dict(lstm_hidden_size=8)'}"
    chosen = imported("ppo_lstm.yml", "CartPole-v1", text=text)["init_args"]
    assert chosen["network"]["init_args"] == {"hidden_size": 8, "num_layers": 1}
    text = "default: {model_class: tqc, n_sampled_goal: 2, goal_selection_strategy: final}"
    model = imported("her.yml", "FetchReach-v4", "--overwrite", text=text)
    assert model["class_path"] == "rl_lightning.TQC"
    assert model["init_args"]["memory"]["init_args"] == {
        "hindsight": True,
        "n_sampled_goal": 2,
        "goal_selection_strategy": "final",
    }


@pytest.mark.parametrize(
    ("name", "env", "text", "said"),
    [
        ("td3.yml", "Pendulum-v2", ENTRIES, "has no entry Pendulum-v2. Did you mean Pendulum-v"),
        ("trpo.yml", "Pendulum-v1", ENTRIES, "Give --algorithm"),
        ("ppo.yml", "A", "- 1", "must hold an entry for each environment"),
        ("ppo.yml", "A", "A: {policy_kwargs: 'dict(('}", "policy_kwargs is no Python expression"),
        ("ppo.yml", "A", f"A: {{policy_kwargs: '{'[' * 5000}'}}", "may have 2,000"),
    ],
    ids=["entry", "algorithm", "layout", "expression", "size"],
)
def test_mistakes_are_named_and_nothing_is_written(name, env, text, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        imported(name, env, text=text)
    assert said in capsys.readouterr().err
    assert not Path("config.yaml").exists()


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "SAC", "TD3", "DDPG"])
def test_the_manual_names_every_default_that_differs(name):
    theirs = getattr(pytest.importorskip("stable_baselines3"), name)
    page = (
        (ROOT / "docs/stable-baselines3.md").read_text().partition("## Defaults that differ")[2].partition("\n## ")[0]
    )
    ours = settings.defaults(getattr(rl, name))
    given = [*inspect.signature(theirs).parameters.values()]
    given += inspect.signature(theirs.policy_aliases["CnnPolicy"]).parameters.values()
    differing = {each.name for each in given if each.name in ours and each.default not in (each.empty, ours[each.name])}
    assert [each for each in sorted({*differing, "net_arch", "action_noise"}) if f"`{each}`" not in page] == []
