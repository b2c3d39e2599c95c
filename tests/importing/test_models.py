"""Models that Stable-Baselines3 itself has saved, against the agents that are made of them."""

import base64
import io
import json
import pickle
import sys
import zipfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.cli import main
from tests.helpers import fit, weights

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common import noise, utils, vec_env  # noqa: E402
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor  # noqa: E402

VECTOR = spaces.Box(-3, 3, (3,))
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict([("z", VECTOR), ("picture", PICTURE), ("cell", spaces.Discrete(4))])
CHOICE, BOX = spaces.Discrete(3), spaces.Box(np.float32([-2, 0]), np.float32([4, 0.5]))
ALGORITHMS = ("PPO", "A2C", "DQN", "SAC", "TD3", "DDPG")


class Noise(gym.Env):
    def __init__(self, observations=VECTOR, actions=CHOICE):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), self.np_random.random() < 0.2, False, {}


def trained(algorithm, policy, env, steps=0, **options):
    """With weights so far from their start that a misplaced one shows."""
    small = {"n_steps": 8} if algorithm in ("PPO", "A2C") else {"buffer_size": 40, "learning_starts": 4}
    small |= {} if algorithm == "A2C" else {"batch_size": 8}
    model = getattr(sb3, algorithm)(policy, env, seed=0, device="cpu", **small | options)
    if steps:
        model.learn(steps)
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight += torch.randn_like(weight) * (0.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1)
    model.save("model.zip")
    return model


def assert_acts_alike(model, agent, space, as_seen=lambda observation: observation):
    space.seed(0)
    batch = gym.vector.utils.batch_space(space, 32).sample()
    theirs = model.predict(as_seen(batch), deterministic=True)[0]
    np.testing.assert_allclose(agent.act(batch), theirs, atol=1e-4)
    return batch


def on_both_sides(model, agent, batch):
    observation = agent.policy.observations.convert(batch)
    inputs = agent.policy.preprocess(rl.batch.Batch(seen=observation).to(agent.device).seen)
    return model.policy.obs_to_tensor(batch)[0], inputs


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("policy", "space"), [("Mlp", VECTOR), ("Cnn", PICTURE), ("MultiInput", MIXED)])
@torch.no_grad()
def test_an_import_acts_and_values_as_the_original(algorithm, policy, space):
    env = partial(Noise, space, CHOICE if algorithm == "DQN" else BOX)
    widths = {"net_arch": [7, 5]} if algorithm in ("DQN", "DDPG") else {}
    model = trained(algorithm, f"{policy}Policy", env(), policy_kwargs=widths)
    rl.from_stable_baselines3("model.zip", env).save("agent.ckpt")
    agent = rl.load("agent.ckpt", env=env)
    assert type(agent).__name__ == algorithm
    theirs, ours = on_both_sides(model, agent, assert_acts_alike(model, agent, space))
    close, action = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4), torch.rand(32, 2)
    if algorithm == "DQN":
        close(agent.policy.network(ours), model.q_net(theirs))
        close(agent.q_target(ours), model.q_net_target(theirs))
    elif algorithm in ("PPO", "A2C"):
        close(agent.critic(ours), model.policy.predict_values(theirs))
        close(agent.policy.head.log_std.exp() * torch.tensor([3, 0.25]), model.policy.log_std.exp())
    else:
        for own, other in ((agent.critics, model.critic), (agent.critics_target, model.critic_target)):
            close(own(ours, action), torch.stack(other(theirs, action))[..., 0])
    if algorithm == "SAC":
        close(agent.policy.network(ours), torch.cat(model.actor.get_action_dist_params(theirs)[:2], 1))
    elif algorithm in ("TD3", "DDPG"):
        close(agent.actor_target(ours).tanh(), model.actor_target(theirs))


SDE = {"use_sde": True}
VARIANTS = {
    "several choices": ("PPO", "Mlp", VECTOR, spaces.MultiDiscrete([2, 4, 3]), {}, {}),
    "binary choices": ("A2C", "Mlp", spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(3), {}, {}),
    "elu, apart": (
        "PPO",
        "Mlp",
        spaces.MultiBinary(5),
        CHOICE,
        {},
        {"activation_fn": torch.nn.ELU, "net_arch": {"pi": [4], "vf": []}},
    ),
    "a flattened picture": ("PPO", "Mlp", spaces.Box(0, 255, (7, 6, 3), np.uint8), BOX, {}, {}),
    "bytes that are no picture there": ("SAC", "Mlp", spaces.Box(0, 255, (5, 5), np.uint8), BOX, {}, {}),
    "a picture that is none here": ("TD3", "Mlp", spaces.Box(0, 255, (2, 3, 3), np.uint8), BOX, {}, {}),
    "undivided pixels": ("DQN", "Cnn", PICTURE, CHOICE, {}, {"normalize_images": False}),
    "a grid of floats": ("PPO", "Cnn", spaces.Box(0, 1, (40, 36, 36)), BOX, {}, {"normalize_images": False}),
    "two encoders": (
        "PPO",
        "Cnn",
        PICTURE,
        BOX,
        {},
        {"share_features_extractor": False, "features_extractor_kwargs": {"features_dim": 9}},
    ),
    "one encoder": ("SAC", "MultiInput", MIXED, BOX, {}, {"share_features_extractor": True, "n_critics": 3}),
    "gSDE": ("PPO", "Mlp", VECTOR, BOX, SDE, {"full_std": False, "use_expln": True}),
    "squashed gSDE": ("PPO", "Mlp", VECTOR, BOX, SDE, {"squash_output": True}),
    "SAC with gSDE": ("SAC", "Mlp", VECTOR, BOX, SDE, {"net_arch": {"pi": [6], "qf": [4, 4]}}),
}


@pytest.mark.parametrize(("algorithm", "policy", "space", "actions", "options", "own"), VARIANTS.values(), ids=VARIANTS)
def test_other_spaces_and_policy_settings_act_alike(algorithm, policy, space, actions, options, own):
    env = partial(Noise, space, actions)
    model = trained(algorithm, f"{policy}Policy", env(), policy_kwargs=dict(own), **options)
    assert_acts_alike(model, rl.from_stable_baselines3("model.zip", env), space)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_command_needs_no_stable_baselines3_and_its_checkpoint_trains_on(algorithm, monkeypatch, capsys):
    env = "CartPole-v1" if algorithm in ("PPO", "DQN") else "Pendulum-v1"
    trained(algorithm, "MlpPolicy", env, 16, gamma=0.9, policy_kwargs={"net_arch": [8]})
    for name in [name for name in sys.modules if name.startswith("stable_baselines3")]:
        monkeypatch.setitem(sys.modules, name, None)
    main(["import", "model.zip", "--env", env, "--output", "agent.ckpt"])
    assert "rl-lightning fit --ckpt_path agent.ckpt --model.total_timesteps 16" in capsys.readouterr().out
    main(["fit", "--ckpt_path=agent.ckpt", "--model.total_timesteps=16", "--model.eval_episodes=1"])
    before, after = map(rl.load, ("agent.ckpt", "lightning_logs/version_0/checkpoints/last.ckpt"))
    assert (after.num_timesteps, after.gamma) == (16, 0.9)
    name = "policy.network.layers.0.weight"
    assert 0 < (weights(after)[name] - weights(before)[name]).abs().max() < 0.1


def test_a_dict_policy_trains_on_from_the_command_line():
    gym.register("toys/Mixed-v0", lambda: Noise(MIXED, BOX))
    trained("PPO", "MultiInputPolicy", Noise(MIXED, BOX), n_epochs=1)
    main(["import", "model", "--env", "toys/Mixed-v0"])
    main(["fit", "--ckpt_path=agent.ckpt", "--model.total_timesteps=8", "--model.eval_episodes=1"])
    assert rl.load("lightning_logs/version_0/checkpoints/last.ckpt").finished


def test_settings_come_along_and_what_cannot_is_named(caplog):
    schedules = {"learning_rate": utils.LinearSchedule(1e-3, 1e-4, 1.0), "clip_range": 0.1}
    trained("PPO", "MlpPolicy", Noise(), clip_range_vf=lambda left: left**2, target_kl=0.1, **schedules)
    chosen = rl.from_stable_baselines3("model.zip", Noise).hparams
    assert (chosen.learning_rate, chosen.clip_range, chosen.target_kl) == ((1e-3, 1e-4), 0.1, 0.1)
    (note,) = caplog.messages
    assert note.startswith("clip_range_vf: a function has no counterpart. The default, None, takes its place.")
    drift = noise.OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.3))
    trained("TD3", "MlpPolicy", Noise(actions=BOX), train_freq=300, n_steps=3, action_noise=drift, policy_delay=4)
    agent = rl.from_stable_baselines3("model.zip", partial(Noise, actions=BOX), tau=0.5)
    assert (agent.cycle_steps, agent.memory.n_steps, agent.policy_delay, agent.tau) == (300, 3, 4, 0.5)
    assert (type(agent.action_noise), agent.action_noise.sigma) == (rl.OrnsteinUhlenbeckNoise, 0.3)


def linear_schedule(rate):
    return lambda left: rate * left


def test_numpys_numbers_are_read_and_assumptions_are_named(caplog):
    numbers = {"gamma": np.float32(0.5), "n_epochs": np.int64(3), "learning_rate": linear_schedule(0.01)}
    own = {"squash_output": True, "full_std": False}
    trained("PPO", "MlpPolicy", Noise(actions=BOX), use_sde=True, policy_kwargs=own, **numbers)
    chosen = rl.from_stable_baselines3("model.zip", partial(Noise, actions=BOX)).hparams
    assert (chosen.gamma, chosen.n_epochs, chosen.learning_rate) == (0.5, 3, (0.01, 0))
    assert [note.partition(":")[0] for note in caplog.messages] == ["learning_rate", "squash_output", "full_std"]


@pytest.mark.parametrize("n_envs", [1, 2])
def test_drifting_noise_keeps_its_pace_and_what_it_cannot_keep_is_named(n_envs, caplog):
    drift = noise.OrnsteinUhlenbeckActionNoise(np.full(2, 0.2), np.array([0.25, 0.75]), theta=0.5, dt=1)
    env = partial(Noise, actions=BOX)
    own = {"action_noise": drift, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    trained("TD3", "MlpPolicy", vec_env.DummyVecEnv([env] * n_envs), 4, **own)
    ours = rl.from_stable_baselines3("model.zip", env).action_noise
    assert (ours.sigma, ours.theta, ours.dt) == (0.5, 0.5, 1)
    named = {note.partition(":")[0] for note in caplog.messages}
    assert named == {"noise_std", "noise_mean", "handle_timeout_termination"}


def test_actions_that_would_be_shifted_are_refused():
    env = partial(Noise, actions=spaces.Discrete(3, start=-1))
    trained("PPO", "MlpPolicy", env())
    with pytest.raises(rl.SettingError, match="ignores the start"):
        rl.from_stable_baselines3("model.zip", env)


def test_an_entry_too_far_from_zero_for_32_bits_is_named(caplog):
    env = partial(Noise, spaces.Box(1e9, 1e9 + 100, (2,), np.float64))
    wrapped = vec_env.VecNormalize(vec_env.DummyVecEnv([env]))
    wrapped.obs_rms.mean, wrapped.obs_rms.var = np.full(2, 1e9), np.full(2, 1e4)
    wrapped.save("statistics.pkl")
    trained("PPO", "MlpPolicy", wrapped)
    rl.from_stable_baselines3("model.zip", env, trust=True, normalization="statistics.pkl")
    assert "lies 1e+07 standard deviations from 0" in caplog.text


def test_a_trained_dqn_goes_on_from_its_last_epsilon_and_sac_from_its_temperature():
    trained("DQN", "MlpPolicy", Noise(), 16, exploration_final_eps=0.07)
    agent = rl.from_stable_baselines3("model.zip", Noise)
    assert (agent.epsilon, agent.warmup_policy) == ((0.07, 0.07), "agent")
    model = trained("SAC", "MlpPolicy", Noise(actions=BOX), 8, ent_coef="auto_0.2")
    agent = rl.from_stable_baselines3("model.zip", partial(Noise, actions=BOX))
    assert agent.log_temperature.item() == pytest.approx(model.log_ent_coef.item())


@pytest.mark.parametrize(("space", "keys"), [(VECTOR, None), (MIXED, ["z"])])
def test_normalisation_needs_trust_and_then_acts_alike(space, keys, monkeypatch):
    env = partial(Noise, space, BOX)
    wrapped = vec_env.VecNormalize(vec_env.DummyVecEnv([env]), clip_obs=1.5, epsilon=1e-2, norm_obs_keys=keys)
    model = trained("PPO", "MultiInputPolicy" if keys else "MlpPolicy", wrapped, 8, n_epochs=1)
    with pytest.raises(rl.SettingError, match="was trained inside a VecNormalize"):
        rl.from_stable_baselines3("model.zip", env)
    wrapped.save("vec_normalize.pkl")
    with pytest.raises(rl.CheckpointError, match="--trust"):
        rl.from_stable_baselines3("model.zip", env)
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "stable_baselines3.common.vec_env.vec_normalize", None)
        agent = rl.from_stable_baselines3("model.zip", env, trust=True, eval_episodes=0)
    assert_acts_alike(model, agent, space, wrapped.normalize_obs)
    assert agent.reward_scaler(torch.tensor(1.0)).item() == pytest.approx(wrapped.normalize_reward(np.ones(1))[0])
    assert fit(agent).finished
    assert not rl.from_stable_baselines3("model.zip", env, normalization="none").normalize_observations


def test_statistics_that_may_be_another_models_are_not_guessed_at():
    vec_env.VecNormalize(vec_env.DummyVecEnv([Noise])).save("vec_normalize.pkl")
    trained("DQN", "MlpPolicy", Noise(), 8)
    with pytest.raises(rl.SettingError, match="--normalization none"):
        rl.from_stable_baselines3("model.zip", Noise, trust=True)
    trained("A2C", "MlpPolicy", Noise(), 8)
    assert not rl.from_stable_baselines3("model.zip", Noise, trust=True).normalize_observations


@pytest.mark.parametrize(("policy", "space"), [("MlpPolicy", VECTOR), ("CnnPolicy", PICTURE)])
def test_stacked_frames_need_their_wrapper(policy, space):
    env = partial(Noise, space, BOX)
    model = trained("PPO", policy, vec_env.VecFrameStack(vec_env.DummyVecEnv([env]), 2))
    with pytest.raises(rl.SettingError, match="FrameStackObservation.*stack_size: 2"):
        rl.from_stable_baselines3("model.zip", env)
    stack = partial(gym.wrappers.FrameStackObservation, stack_size=2, padding_type="zero")
    agent = rl.from_stable_baselines3("model.zip", env, wrappers=[stack])
    assert_acts_alike(model, agent, agent.observation_space, lambda frames: np.concatenate(frames.swapaxes(0, 1), -1))


def rewritten(change):
    with zipfile.ZipFile("model.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["data"] = json.loads(members["data"])
    change(members)
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, json.dumps(content) if isinstance(content, dict) else content)


def test_hidden_layers_that_older_releases_shared_are_copied():
    model = trained("PPO", "MlpPolicy", Noise(actions=BOX), policy_kwargs={"net_arch": [6, 4]})
    older = {key.replace("policy_net.0", "shared_net.0"): value for key, value in model.policy.state_dict().items()}
    torch.save({key: value for key, value in older.items() if "value_net.0" not in key}, file := io.BytesIO())
    rewritten(lambda members: members.update({"policy.pth": file.getvalue()}))
    assert_acts_alike(model, rl.from_stable_baselines3("model.zip", partial(Noise, actions=BOX)), VECTOR)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_no_pickle_in_the_file_is_run():
    def plant(members):
        for name in ("learning_rate", "policy_class", "observation_space", "action_space", "clip_range"):
            if not isinstance(members["data"][name], dict):
                members["data"][name] = {":type:": "function"}
            members["data"][name][":serialized:"] = base64.b64encode(pickle.dumps(LeavesAMark())).decode()

    model = trained("PPO", "MlpPolicy", Noise())
    rewritten(plant)
    assert_acts_alike(model, rl.from_stable_baselines3("model.zip", Noise), VECTOR)
    torch.save({"weight": LeavesAMark()}, file := io.BytesIO())
    rewritten(lambda members: members.update({"policy.pth": file.getvalue()}))
    with pytest.raises(rl.CheckpointError, match="more than tensors"):
        rl.from_stable_baselines3("model.zip", Noise)
    assert not Path("mark").exists()


class Doubling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, observation):
        return 2 * observation


@pytest.mark.parametrize(
    ("own", "env", "said"),
    [
        ({"features_extractor_class": Doubling}, {}, "features extractor.*Doubling"),
        ({"activation_fn": torch.nn.Softsign}, {}, "activation.*Softsign"),
        ({}, {"actions": spaces.Box(-1, 1, (2,))}, "has the actions Box"),
        ({}, {"actions": CHOICE}, "has the actions Box"),
        ({}, {"observations": spaces.Box(0, 1, (4,))}, r"has the observations Box \(3,\)"),
        ({}, {"observations": MIXED}, "has the observations"),
    ],
)
def test_what_would_act_differently_is_refused(own, env, said):
    trained("PPO", "MlpPolicy", Noise(actions=BOX), policy_kwargs=own)
    with pytest.raises(rl.Error, match=said):
        rl.from_stable_baselines3("model.zip", partial(Noise, **{"actions": BOX} | env))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda members: members.pop("policy.pth"), "it has no policy.pth"),
        (lambda members: members.update({"policy.pth": members["policy.pth"][:300]}), "Cannot read"),
        (lambda members: members.update(data="[" * 10**5), "Cannot read"),
        (lambda members: members["data"].pop("observation_space"), "is not laid out"),
        (lambda members: members["data"]["policy_class"].update(__module__="sb3_contrib.tqc"), "from sb3_contrib.tqc"),
    ],
)
def test_damaged_and_foreign_files_get_a_clear_error(change, said):
    trained("PPO", "MlpPolicy", Noise())
    rewritten(change)
    with pytest.raises(rl.CheckpointError, match=said):
        rl.from_stable_baselines3("model.zip", Noise)
