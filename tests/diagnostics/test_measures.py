import math
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import metadata

import rl_lightning as rl
from rl_lightning.core.diagnostics import callback, measures
from rl_lightning.exploration.heat_maps import Axis, draw_heat_map
from rl_lightning.networks.actions import actions_of
from tests.conformance.cases import BUDGET, make
from tests.helpers import fit


def logged(agent, **options):
    fit(agent, logger=(logger := TensorBoardLogger("logs")), **options)
    return EventAccumulator(logger.log_dir, {"scalars": 0, "histograms": 0}).Reload()


def values(events, name):
    return [each.value for each in events.Scalars(name)]


class Countdown(gym.Env):
    """Five steps with a reward of 2 each. The second entry of an observation is always 300."""

    observation_space, action_space = gym.spaces.Box(0, 300, (2,)), gym.spaces.Box(-5, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return np.float32([self.left, 300]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.left, 300]), 2.0, not self.left, False, {}


@pytest.mark.parametrize(
    ("predicted", "share"), [([1, 2, 3], 1), ([7, 7, 7], 0), ([3, 2, 1], -3), ([1.5, 2, 2.5], 0.75)]
)
def test_explained_variance(predicted, share):
    found = measures.explained_variance(torch.tensor(predicted).float(), torch.tensor([1.0, 2, 3]))
    assert found.item() == pytest.approx(share)
    assert measures.explained_variance(torch.tensor(predicted).float(), torch.ones(3)).isnan()


def test_only_bounded_continuous_entries_count_as_at_their_bounds():
    action, box = torch.tensor([[1, 1.7, 0.5], [1, -0.995, 0.98]]), gym.spaces.Box(0, 9, (2,))
    both = gym.spaces.Dict(choice=gym.spaces.Discrete(2), force=box)
    assert measures.share_at_bounds(action, actions_of(both)) == 0.5
    assert measures.share_at_bounds(action, actions_of(gym.spaces.Box(-np.inf, np.inf, (3,)))) is None


def test_a_unit_is_dead_only_if_it_is_flat_on_every_row():
    rows = torch.tensor([[-1.0, -1, 3, 9], [-2, 1, -4, 2]])
    for layer, dead in ((torch.nn.ReLU(), [1, 0, 0, 0]), (torch.nn.Tanh(), [0, 0, 1, 0])):
        with measures.watching_units(layer) as flags:
            layer(rows)
            layer(rows.T[None, :, :, None])  # as the channels of a convolution
        layer(rows)
        assert [each.int().tolist() for each in flags] == [dead, dead]


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 0.1}, {"max_grad_norm": 0.1, "clip_each_tensor": True}])
def test_the_gradients_norm_is_that_before_clipping(compile, clipping):
    class Linear(rl.DQN):
        def loss(self, batch):
            return 3 * self.policy.network.layers[-1].bias[0] - 4 * self.policy.network.layers[0].weight[0, 0]

        def learn_from(self, batch):
            self.update.step(batch)

    agent = Linear(
        "CartPole-v1",
        total_timesteps=16,
        learning_starts=4,
        eval_episodes=0,
        compile=compile,
        **{"max_grad_norm": None} | clipping,
    )
    assert fit(agent).trainer.callback_metrics["train/grad_norm/q"] == pytest.approx(5)


@pytest.mark.parametrize("normalize_rewards", [False, True])
def test_a_run_logs_known_values(normalize_rewards):
    how = {"learning_rate": 0.0, "gamma": 0.5, "log_std_init": math.log(40), "normalize_rewards": normalize_rewards}
    agent = rl.A2C(Countdown, total_timesteps=200, n_steps=20, eval_episodes=2, **how)
    events = logged(agent)
    scale = agent.reward_scaler.returns.scale.item() if normalize_rewards else 1
    assert values(events, "value/predicted") == pytest.approx([agent.critic(torch.tensor([[5.0, 300]])).item() / scale])
    assert values(events, "value/discounted_return") == [2 + 1 + 0.5 + 0.25 + 0.125]
    assert values(events, "train/std")[-1] == pytest.approx(40)
    assert values(events, "train/input_scale")[-1] == pytest.approx(300)
    assert values(events, "train/actions_at_bounds")[-1] > 0.8
    assert values(events, "train/dead_units/policy")[-1] > 0.4
    assert values(events, "train/explained_variance")[-1] < 0.2
    parts = [values(events, f"time/{name}_seconds")[-1] for name in ("collecting", "updating", "evaluating")]
    assert min(parts) > 0
    assert sum(parts[:2]) < values(events, "time/elapsed_seconds")[-1]


def test_td_errors_are_those_of_the_updates():
    agent = rl.DDPG(
        Countdown, total_timesteps=20, learning_starts=5, gamma=0.0, learning_rate=0.0, net_arch=[], batch_size=4
    )
    for weight in agent.critics.parameters():
        torch.nn.init.zeros_(weight)
    assert set(values(logged(agent), "train/td_error")) == {2}


def test_the_last_epoch_is_measured_even_when_there_is_no_time_for_the_others(monkeypatch):
    monkeypatch.setattr(callback, "_FREE_SECONDS", -math.inf)
    events = logged(make("PPO"))
    assert [each.step for each in events.Histograms("train/actions")] == [BUDGET]
    assert [each.step for each in events.Scalars("train/input_scale")] == [16, BUDGET]


def test_each_epoch_has_histograms_and_counts_its_saving(monkeypatch):
    monkeypatch.setattr(callback, "_FREE_SECONDS", math.inf)
    agent = make("PPO")
    events = logged(agent, callbacks=[L.pytorch.callbacks.ModelCheckpoint()])
    for name in ("train/actions", "train/advantages", "weights/policy.network.layers.0", "weights/critic.layers.2"):
        assert [each.step for each in events.Histograms(name)] == [96, 192, BUDGET]
    drawn, weight = events.Histograms("weights/critic.layers.2")[-1].histogram_value, agent.critic.layers[2].weight
    assert (drawn.min, drawn.max, sum(drawn.bucket)) == (weight.min().item(), weight.max().item(), 16)
    assert np.all(np.diff([0, *values(events, "time/saving_seconds")]) > 0)


def test_the_settings_are_text_and_hyper_parameters_and_the_layout_has_only_filled_charts():
    events = logged(make("DQN", env_kwargs={"slow_while": "<b>\n```"}))
    text = events.Tensors("config/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "buffer_size: 100" in text
    assert all(line.startswith("    ") for line in text.splitlines())
    (content,) = events.PluginTagToContent("hparams").values()
    columns = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (columns["algorithm"].string_value, columns["memory.n_steps"].number_value) == ("DQN", 2)
    layout = layout_pb2.Layout.FromString(events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    titles = [chart.title for group in layout.category for chart in group.chart]
    assert (titles[0], "TD error" in titles, "Explained variance" in titles) == ("Return", True, False)


@pytest.mark.parametrize("compile", [False, True])
def test_an_own_algorithm_logs_a_keyword_of_its_loss_and_schedules_epsilon_over_the_budget(compile):
    class Own(rl.OffPolicyAgent):
        epsilon = (1.0, 0.0)

        def build(self):
            self.policy = self.make_policy(rl.networks.GreedyHead(self.actions))
            self.update = self.make_updater("q", self.loss, self.policy)

        def explore(self, observation, action_mask):
            self.policy.head.epsilon = self.current_epsilon()
            return super().explore(observation, action_mask)

        def loss(self, batch, alpha):
            return {"loss": alpha * self.policy.outputs(batch.observation).square().mean(), "train/alpha": alpha}

        def learn_from(self, batch):
            self.update.step(batch, alpha=0.25)

    events = logged(Own("CartPole-v1", total_timesteps=40, learning_starts=4, eval_episodes=0, compile=compile))
    assert set(values(events, "train/alpha")) == {0.25}
    assert 0 < values(events, "train/epsilon")[-1] < values(events, "train/epsilon")[0]


def test_what_users_log_is_plotted_against_environment_steps():
    def note(name):
        return lambda trainer, agent, *args: agent.log(name, float(agent.num_timesteps), batch_size=1)

    hooks = {f"on_{name}_end": note(f"own/{name}") for name in ("train_batch", "train_epoch", "validation_epoch")}
    callbacks = [LambdaCallback(**hooks), LearningRateMonitor("step")]
    events = logged(make("A2C", total_timesteps=1600, epoch_timesteps=800), callbacks=callbacks)
    for name in ("own/train_batch", "own/train_epoch", "own/validation_epoch"):
        assert [each.step for each in events.Scalars(name)] == values(events, name)
    assert values(events, "own/train_batch") == list(range(80, 1601, 80))
    assert max(each.step for name in events.Tags()["scalars"] if "lr-" in name for each in events.Scalars(name)) > 1400


def test_measures_can_be_turned_off_and_a_failing_one_ends_no_run(caplog):
    events = logged(make("PPO"), callbacks=[rl.Diagnostics(measure=False, histograms=False)])
    assert "train/explained_variance" not in events.Tags()["scalars"]
    assert not events.Tags()["histograms"]

    class Particular(torch.nn.Flatten):
        def __init__(self, space):
            super().__init__()

        def forward(self, observation):
            assert len(observation) != 16 or self.training
            return observation

    assert logged(make("PPO", network=partial(Particular))).Scalars("train/explained_variance")
    assert caplog.text.count("cannot be logged") == 1


def test_a_heat_map_has_its_counts_inside_named_axes():
    cells = np.array([[0, 1], [100, 10]])
    picture = draw_heat_map(cells, Axis("x", 1), Axis("y", 1))
    grey, lowest, highest = (picture[y, x].tolist() for y, x in ((90, 120), (90, 250), (220, 120)))
    assert (grey, lowest, highest) == ([235, 235, 235], [68, 1, 84], [253, 231, 37])
    for other in (Axis("column", 1), Axis("x", 7)):
        changed = (draw_heat_map(cells, other, Axis("y", 1)) != picture).any((1, 2)).nonzero()[0]
        assert changed.min() > 24 + 256


def test_a_loggers_prefix_and_a_second_fit_with_it_are_respected():
    for prefix in ("", "own"):
        logger = TensorBoardLogger("logs", prefix=prefix)
        fit(fit(make("A2C"), logger=logger, max_steps=8), logger=logger)
        events = EventAccumulator(logger.log_dir).Reload()
        assert {128, BUDGET} <= {each.step for each in events.Scalars(f"{prefix}-train/std".lstrip("-"))}


def test_the_threshold_is_that_of_the_evaluation_environment_and_validation_alone_logs_none():
    gym.register("toys/Short-v0", gym.spec("CartPole-v1").entry_point, reward_threshold=195, max_episode_steps=200)
    agent = rl.A2C("CartPole-v1", eval_env="gymnasium:toys/Short-v0", total_timesteps=20, eval_episodes=1)
    assert values(logged(agent), "eval/reward_threshold") == [195]
    trainer = L.Trainer(callbacks=[rl.Diagnostics()], accelerator="cpu", enable_progress_bar=False)
    trainer.validate(agent, verbose=False)
    assert "eval/return" in trainer.callback_metrics
    assert "eval/reward_threshold" not in trainer.callback_metrics
