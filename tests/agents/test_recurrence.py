"""Networks that carry a state: in rollouts, in replay, in `act` and as experts."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl_lightning as rl
from rl_lightning.networks import GRU, LSTM, MLP, PerKey, Recurrent
from rl_lightning.networks.sequences import BURN_IN, CARRIED, ROWS, START, STATE
from tests import tensor_toys, toys
from tests.conformance.cases import ONLINE, make
from tests.helpers import assert_same, fit, saved, weights

SMALL_GRU, SMALL_LSTM = partial(GRU, hidden_size=8), partial(LSTM, hidden_size=4, num_layers=2)


@pytest.mark.parametrize(("ours", "theirs"), [(GRU, nn.GRU), (LSTM, nn.LSTM)])
def test_the_cells_are_torch_s_and_start_anew_where_an_episode_does(ours, theirs):
    ours, theirs = ours(spaces.Box(-1, 1, (3,)), hidden_size=5, num_layers=2), theirs(3, 5, 2, batch_first=True)
    for layer, (from_input, from_state) in enumerate(zip(ours.from_input, ours.from_state, strict=True)):
        from_input.weight, from_state.weight, from_input.bias, from_state.bias = theirs.all_weights[layer]
    frames, start = torch.randn(2, 6, 3), torch.arange(6).expand(2, 6) % 4 == 0
    expected = torch.cat([theirs(part)[0] for part in frames.split(4, 1)], 1)
    assert_same(ours.unroll(frames, torch.randn(2, ours.state_size), start)[0], expected, 1e-6)


def test_the_burn_in_moves_the_state_and_gets_no_gradient():
    features = rl.DQN(toys.Recall, network=SMALL_GRU).policy.network.features
    frames, flags, state = torch.randn(1, 4, 1, requires_grad=True), torch.zeros(1, 2, dtype=bool), torch.randn(1, 8)
    found = features({"": frames, STATE: state, BURN_IN: flags, START: flags, ROWS: torch.tensor([[1, 0]])})
    assert_same(found, features.encoder.unroll(frames, state)[0][0, [3, 2]], 1e-6)
    assert (torch.autograd.grad(found.sum(), frames)[0].flatten() != 0).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    "settings",
    [
        {"network": SMALL_LSTM},
        {"network": SMALL_GRU, "share_features_extractor": True, "sequence_length": 5},
        {"network": SMALL_GRU, "critic_network": MLP, "env": "CartPole-v1", "vectorization_mode": "vector_entry_point"},
        {"critic_network": SMALL_GRU, "env": tensor_toys.ID},
    ],
    ids=["two networks", "shared", "next-step resets", "critic alone"],
)
def test_ppo_s_first_ratios_are_1_and_its_values_are_those_of_acting(settings):
    agent, resets = make("PPO", **{"n_steps": 24, "sequence_length": 6, **settings}), 0
    for _ in range(3):
        (rollout,) = agent.experience()
        for batch in agent.minibatches(rollout, 12):
            log_prob, _, value = agent.evaluate_actions(batch)
            assert_same((log_prob, value), (batch.log_prob, batch.value), 1e-5)
            resets += batch.observation[START][:, 1:].sum()
    assert resets


def test_a_truncation_is_valued_with_the_state_from_before_the_reset():
    settings = {"env_kwargs": {"length": 3, "truncate": True}, "n_steps": 6, "gae_lambda": 0.0, "gamma": 1.0}
    agent = rl.PPO(toys.Count, network=SMALL_GRU, **settings)
    (rollout,) = agent.experience()
    episode = torch.tensor([[[agent.memory.latest(6).observation[0, 0], time] for time in range(4)]])
    values = agent.critic.layers(agent.critic.features.encoder.unroll(episode, torch.zeros(1, 8))[0]).flatten()
    assert_same(rollout.value_target[:3], 1 + values[1:].detach(), 1e-6)


def test_stored_states_are_those_of_the_whole_episode_also_in_a_warm_up():
    agent = rl.SAC(toys.Strict, network=SMALL_LSTM, learning_starts=3, net_arch=[4])
    agent.collect(7)
    steps = agent.memory.latest(7).to(torch.device("cpu"))
    encoders = [each.features.encoder for each in (agent.policy.network, agent.critics)]
    expected = torch.cat([each.unroll(steps.observation[None, :4], torch.zeros(1, 16))[1] for each in encoders], 1)
    assert_same(steps[CARRIED][4], expected[0].detach(), 1e-6)
    assert steps[CARRIED].any(1).tolist() == [False, True, True, True, True, False, True]


REPLAY = {"batch_size": 32, "learning_starts": 50, "train_freq": 1, "sequence_length": 3, "total_timesteps": 1600}


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (rl.PPO, {"network": LSTM, "n_steps": 10, "batch_size": 80, "n_epochs": 2, "total_timesteps": 4000}),
        (rl.PQN, {"network": GRU, "n_steps": 6, "total_timesteps": 3000, "optimizer": torch.optim.Adam}),
        (rl.DQN, {"network": GRU, **REPLAY, "target_update_interval": 50}),
    ],
)
def test_they_remember_and_act_keeps_each_episode_s_state(cls, settings):
    L.seed_everything(0)
    agent = fit(cls(toys.Recall, n_envs=8, learning_rate=1e-2, net_arch=[], eval_episodes=0, **settings))
    assert agent.evaluate(20)["return"] == 1
    agent.act([[1.0], [1.0]], episode_start=True)
    agent.act([[0.0], [-1.0]], episode_start=[False, True])
    agent.evaluate(1)  # which has a state of its own
    assert agent.act([[0.0], [0.0]])[0] == 1
    assert agent.act([[0.0], [0.0]])[1] == 0
    with pytest.raises(rl.SettingError, match="remembers 2 episode"):
        agent.act([0.0])
    assert rl.record(saved(agent), toys.Recall, episodes=12, trust=True).reward.sum() == 12


SHOWN = {"expert": toys.guess_box_expert, "expert_episodes": 4}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("REINFORCE", {}),
        ("PQN", {"reward": ONLINE["reward"]}),
        ("QRDQN", {}),
        ("DiscreteSAC", {}),
        ("TQC", {"share_features_extractor": True}),
        ("CrossQ", SHOWN),
        ("TD3", {**SHOWN, "demonstration_share": 0.5, "cloning_weight": 1}),
        ("DAgger", {}),
    ],
)
def test_every_kind_of_agent_trains_its_recurrence_and_resumes_exactly(name, settings):
    def agent():
        return make(name, **{"network": SMALL_GRU, "sequence_length": 4, "total_timesteps": 64, **settings})

    before, unbroken = weights(agent()), weights(fit(agent()))
    assert [key for key in before if "from_state" in key and torch.equal(before[key], unbroken[key])] == []
    assert_same(
        weights(fit(agent(), saved(fit(agent(), max_steps=2 if "n_steps" in agent().hparams else 9)))), unbroken
    )


def test_dictionaries_images_and_masks_pass_through_sequences():
    seen = spaces.Dict(image=spaces.Box(0, 255, (20, 20, 3), np.uint8), place=spaces.Discrete(3))
    encoder = partial(PerKey, encoders={"image": partial(rl.networks.CNN, channels=[2], features_dim=4)})
    settings = {"network": partial(SMALL_GRU, encoder=encoder), "sequence_length": 2, "total_timesteps": 24}
    for cls, own in ((rl.PPO, {"n_steps": 12, "n_epochs": 1}), (rl.DQN, {"learning_starts": 8, "buffer_size": 10})):
        agent = fit(cls(lambda: toys.Strict(seen, spaces.Discrete(4), masked=True), **settings, **own))
        assert agent.update.count >= 2


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("PPO", {"sequence_length": 4}, "sequence_length needs a network that carries a state"),
        ("DQN", {"burn_in": 0, "network": Recurrent}, "burn_in needs a network"),
        ("PPO", {"network": GRU, "sequence_length": 9}, "must not exceed n_steps"),
        ("PPO", {"network": Recurrent, "critic_network": GRU}, "both of one kind"),
        ("PPO", {"network": partial(GRU, encoder=Recurrent)}, "cannot be recurrent"),
        ("PPO", {"network": partial(Recurrent, encoder=LSTM)}, "cannot carry a state"),
        ("Hindsight", {"network": GRU}, "With hindsight, use Recurrent"),
        ("PPO", {"network": GRU, "reward": rl.AIRL(expert=toys.guess_expert)}, "Use GAIL"),
        ("PPO", {"lstm_hidden_size": 8}, "networks.LSTM"),
        ("BC", {"network": GRU}, "learns from single steps"),
        ("Teleporter", {"network": GRU}, "cannot be recurrent"),
    ],
)
def test_refusals(name, settings, message):
    with pytest.raises(rl.SettingError, match=message):
        make(name, **settings)


def test_the_network_is_never_run_without_its_state():
    with pytest.raises(rl.SettingError, match="got observations without one"):
        rl.PPO("CartPole-v1", network=GRU).policy.outputs(torch.zeros(1, 4))


def test_the_stored_states_count_towards_the_memory_s_size():
    with pytest.raises(rl.SettingError, match=r"would take 4,1\d\d.\d GB"):
        fit(make("DQN", network=partial(LSTM, hidden_size=512), buffer_size=10**9, memory=None))


@pytest.mark.parametrize("n_envs", [1, 2, 8])
def test_demonstrations_stay_whole_and_their_states_follow_the_weights(n_envs):
    shown = {"expert": toys.guess_expert, "expert_episodes": 3, "demonstration_share": 0.5, "sequence_length": 2}
    agent = fit(rl.DQN(toys.Recall, network=SMALL_GRU, n_envs=n_envs, total_timesteps=8, learning_starts=999, **shown))
    encoder, memory = agent.policy.network.features.encoder, agent.lasting_demonstrations
    encoder.from_input[0].weight.data += 1
    list(agent.run.cycles(agent.num_timesteps + 2 * agent.timesteps_per_cycle))
    steps = memory.latest(memory.rows).to(torch.device("cpu"))
    seen, stored = (
        each.unflatten(0, (-1, n_envs)).swapaxes(0, 1).flatten(0, 1) for each in (steps.observation, steps[CARRIED])
    )
    episodes = seen.view(-1, 3, 1)
    assert (episodes.abs().flatten(1) == torch.tensor([1, 0, 0])).all()
    expected = encoder.unroll(episodes, torch.zeros(len(episodes), 8))[0].detach()
    assert_same(stored.view(-1, 3, 8), torch.cat([0 * expected[:, :1], expected[:, :2]], 1), 1e-6)


def test_a_cell_of_one_s_own():
    class Elman(rl.networks.Carrying):
        gates, vectors = 1, 1

        def cell(self, from_input, from_state, state):
            return (from_input + from_state(state)).tanh()

    assert fit(make("PPO", network=Elman)).evaluate(20)["success"] > 0.9
