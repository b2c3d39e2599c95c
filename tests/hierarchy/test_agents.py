import gymnasium as gym
import lightning as L
import numpy as np
import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_lightning as rl
from tests.helpers import assert_same, fit, saved, weights

PUZZLE = "rl_lightning/Puzzle-v0"
SMALL = {"n_envs": 4, "total_timesteps": 320, "learning_starts": 40, "batch_size": 8, "tier_batch_size": 8}
SMALL |= {"eval_episodes": 0, "buffer_size": 200, "env_kwargs": {"level": "strict5", "height": 5, "max_steps": 9}}


class Coin(gym.Env):
    """A user's own world, without walls or a goal: fetch the coin."""

    observation_space, action_space = gym.spaces.MultiBinary((2, 3, 4)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.player, self.coin = (divmod(cell, 4) for cell in self.np_random.permutation(12)[:2])
        return self.planes(), {}

    def planes(self):
        planes = np.zeros((2, 3, 4), np.int8)
        planes[0, *self.player] = planes[1, *self.coin] = 1
        return planes

    def step(self, action):
        moved = np.add(self.player, [(0, 1), (1, 0), (0, -1), (-1, 0)][action])
        self.player = tuple(moved.clip(0, (2, 3)))
        won = self.player == self.coin
        return self.planes(), float(won), bool(won), False, {"is_success": won}


def test_learns_on_a_users_own_grid_world():
    wrappers = [lambda env: gym.wrappers.TimeLimit(env, 12)]
    settings = {"n_envs": 16, "learning_starts": 200, "learning_rate": 3e-3, "batch_size": 64, "tier_delay": 1}
    agent = fit(rl.Teleporter(Coin, wrappers=wrappers, total_timesteps=10_000, eval_episodes=0, **settings))
    result = agent.evaluate(50, deterministic=False)
    assert result["success"] > 0.9
    assert result["length"] < 4.5


@pytest.mark.parametrize("timing", ["episode_start", "random"])
@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_a_run_with_edits_resumes_exactly(mode, timing, caplog):
    def make():
        L.seed_everything(0, verbose=False)
        return rl.Counterfactual(PUZZLE, vectorization_mode=mode, edit_timing=timing, edits=(1, 3), **SMALL)

    unbroken = fit(make())
    assert len(unbroken.editor_memory) > 10
    assert_same(weights(fit(make(), saved(fit(make(), max_steps=31)))), weights(unbroken))
    assert "not exactly" not in caplog.text


@pytest.mark.parametrize("score", ["easy", "random"])
def test_every_edit_deletes_an_object_and_gets_the_games_outcome(score):
    kwargs = {"level": "#####\n#PG1#\n#23.#\n#####", "max_steps": 3}
    agent = rl.Counterfactual(PUZZLE, env_kwargs=kwargs, edits=3, edit_score=score, n_envs=8)
    agent.collect(30)
    edits = agent.editor_memory.latest(1000)
    assert set(edits.action) == {8, 11, 12}
    assert edits.terminated.all()
    left, games = edits.observation[:, 3:].sum((1, 2, 3)), agent.run.collector.finished
    for gems in (3, 2, 1):
        assert (left == gems).sum() == len(games)
        assert edits.reward[left == gems].sum() == sum(game.success for game in games) > 0


def test_random_timing_edits_as_often_and_bootstraps_between_edits():
    kwargs = {"level": "rocks", "max_steps": 10}
    agent = rl.Counterfactual(PUZZLE, env_kwargs=kwargs, edits=2, edit_timing="random", n_envs=2)
    agent.collect(1)
    assert agent.games.edited.all()
    agent.collect(799)
    edits = agent.editor_memory.latest(10_000)
    assert len(edits.action) == pytest.approx(2 * 2 * 80, rel=0.2)
    assert 0.2 < edits.terminated.mean() < 0.7


def test_starts_from_a_teleporter():
    teleporter = fit(rl.Teleporter(PUZZLE, net_arch=[8], **SMALL))
    agent = rl.Counterfactual(PUZZLE, init_from=saved(teleporter), **SMALL)
    assert_same(agent.policy.state_dict(), teleporter.policy.state_dict())
    assert fit(agent).num_timesteps == 320


def test_tensorboard_has_each_tier_and_the_value_map():
    for cls, tiers in ((rl.MetaTeleporter, ("top", "middle")), (rl.Counterfactual, ("teleporter",))):
        fit(cls(PUZZLE, **SMALL), logger=(logger := TensorBoardLogger(".")))
        tags = EventAccumulator(logger.log_dir).Reload().Tags()
        wanted = {f"train/{tier}/{name}" for tier in tiers for name in ("arrival", "steps", "return")}
        assert wanted | {f"loss/{name}" for name in (*tiers, "mover")} <= set(tags["scalars"])
        assert tags["images"] == [f"train/{tiers[0]}/values", "train/causal_graph"]
    assert {"loss/editor", "train/success_unedited", "train/success_edited"} <= set(tags["scalars"])


def test_a_rendered_episode_shows_the_targets():
    frames = []

    class Film(gym.Wrapper):
        def step(self, action):
            outcome = self.env.step(action)
            frames.append(self.render())
            return outcome

    rl.MetaTeleporter(PUZZLE, eval_env_kwargs={"render_mode": "ansi", "max_steps": 3}, wrappers=[Film]).evaluate(1)
    assert [frame.count("; target") for frame in frames] == [2, 2, 2]


def test_act_keeps_its_targets_until_a_new_episode():
    agent, env = rl.Teleporter(PUZZLE), gym.make(PUZZLE)
    boards = np.stack([env.reset(seed=seed)[0] for seed in range(40)])
    agent.act(boards, episode_start=True, deterministic=False)
    first = agent.policy.targets
    assert env.unwrapped.target_cells.flat[first].all()
    agent.evaluate(1)
    agent.act(boards, episode_start=np.arange(40) < 20)
    away = boards[:, 0].reshape(40, -1).argmax(1) != first[:, 0]
    kept = (agent.policy.targets == first)[:, 0]
    assert kept[20:][away[20:]].all()
    assert not kept[:20].all()
    with pytest.raises(rl.SettingError, match="episode_start=True"):
        agent.act(boards[0])


def test_a_hierarchy_can_be_an_expert():
    teleporter = fit(rl.Teleporter(PUZZLE, **SMALL))
    shown = rl.record(saved(teleporter), PUZZLE, env_kwargs=SMALL["env_kwargs"], episodes=3)
    assert shown.action.tolist() == np.concatenate(teleporter.evaluate(3, trace=True)["actions"]).tolist()
    pupil = rl.DAgger(
        PUZZLE, env_kwargs=SMALL["env_kwargs"], expert="agent.ckpt", total_timesteps=30, learning_starts=9
    )
    assert len(fit(pupil).memory) == 30


def test_a_ready_vector_environment_that_resets_in_the_next_step():
    env = gym.make_vec(PUZZLE, 2, "sync", level="P.1G\n", max_steps=2)
    agent = rl.Teleporter(env, eval_episodes=0, abandon_probability=1)
    agent.collect(9)
    assert len(agent.memory) == len(agent.teleporter_memory) == 12


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (rl.Teleporter, {"env": "CartPole-v1"}, "planes, height, width"),
        (rl.Teleporter, {"normalize_observations": True}, "cannot take normalize_observations"),
        (rl.Teleporter, {"network": rl.networks.Recurrent}, "cannot be recurrent"),
        (rl.Teleporter, {"final_temperature": 0}, "above 0"),
        (rl.Counterfactual, {"env": Coin}, "deletable_planes"),
        (rl.Counterfactual, {"edit_score": 4}, "balanced_relevant"),
        (rl.Counterfactual, {"edits": (3, 1)}, "lowest, highest"),
    ],
)
def test_refusals(cls, settings, message):
    with pytest.raises(rl.SettingError, match=message):
        fit(cls(**{"env": PUZZLE, **settings}))
