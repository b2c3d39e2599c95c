import copy
import io

import gymnasium as gym
import lightning as L
import numba
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_lightning as rl
from rl_lightning.core.store.checkpoints import encode
from rl_lightning.kernels import new_stream
from tests import toys
from tests.exploration.builders import Line, Lock, episode, ready
from tests.helpers import assert_same, fit, saved, weights

PASS, PUSH_BOX = "rl_lightning/Pass-v0", "rl_lightning/PushBox-v0"
BOTH = pytest.mark.parametrize("cls", [rl.QLearning, rl.CMAE])


def trained(cls, env, steps, seed=0, **settings):
    L.seed_everything(seed, verbose=False)
    return fit(cls(env, **{"total_timesteps": steps, "epoch_timesteps": steps, "eval_episodes": 0, **settings}))


def everything(agent):
    def tensors(value):
        return {k: tensors(v) for k, v in value.items() if k != "settings"} if isinstance(value, dict) else value

    return weights(agent), tensors(encode(agent.shared_state()))


def test_known_exploration_table():
    a, b, c, goal = range(4)
    agent = ready(episode([a, b, a, c, goal, 9], [0, 1, 1, 0, 0], rewards=7))
    agent.train_exploration(b, np.array([0]))  # an earlier goal leaves no trace
    agent.train_exploration(goal, np.array([1]))
    expected = [[8.1450625e-6, 9.025e-4], [0, 8.57375e-5], [0.0095, 0], [0, 0.1]]
    np.testing.assert_allclose([agent.exploration[state] for state in range(4)], expected, rtol=1e-12)


@pytest.mark.parametrize(("length", "rate", "reaches"), [(300, 0.1, True), (400, 0.1, False), (400, 1.0, True)])
def test_a_goals_value_reaches_the_start_or_the_user_is_told(length, rate, reaches, caplog):
    agent = ready(episode(range(length + 2), 1), env_kwargs={"length": 500}, exploration_learning_rate=rate)
    agent.train_exploration(length, np.array([1]))
    assert (agent.exploration[0][1] > 0) == reaches != ("exploration_learning_rate" in caplog.text)


def test_the_best_success_outlasts_the_ring_and_is_replayed_backwards():
    won = [episode(path, 1, [0] * (len(path) - 2) + [1], True, True) for path in ([0, 5, 6, 7, 9], [0, 1, 2, 9])]
    agent = ready(won[0], won[1], won[0], episode([0, 9], 0, 5), episode([8] * 9), buffer_size=8, batch_size=3)
    agent.train_target(new_stream(0))
    assert agent.policy.q_values([0, 1, 2, 5])[:, 1] == pytest.approx([0.05 * 0.0475**2, 0.05 * 0.0475, 0.05, 0])
    uniform = ready(won[1], episode([8] * 9), buffer_size=8, target_replay="uniform")
    uniform.train_target(new_stream(0))
    assert len(uniform.policy.table) == 0


@pytest.mark.parametrize(("replay", "batch_size"), [("success", 7), ("uniform", 7), ("success", 512)])
def test_target_replay_makes_batch_size_updates(replay, batch_size):
    agent = ready(episode([0, 9], 1, 1, True, True), target_replay=replay, batch_size=batch_size, learning_rate=0.001)
    agent.train_target(new_stream(0))
    assert agent.policy.q_values(0)[1] == pytest.approx(1 - 0.999**batch_size)


@pytest.mark.parametrize("keep", [True, False])
def test_the_policy_keeps_what_the_target_tables_once_solved_alone(keep):
    won = episode([0, 1, 2, 9], 1, [0, 0, 1], True, True)
    agent = ready(won, keep_solution=keep)
    assert len(agent.policy.kept) == 0  # that success was luck
    agent.train_target(new_stream(0))
    agent.remember_episodes(won, agent.visits.add(won))
    agent.policy.table[1] = 9, 0  # the tables drift
    agent.remember_episodes(won, agent.visits.add(won))
    assert (list(agent.act([0, 1, 2])), agent.policy.q_values(1).argmax()) == ([1, keep, 1], keep)


def test_another_learner_starts_from_the_kept_solution_and_can_leave_it():
    source = trained(rl.CMAE, "toys/Line-v0", 2000)
    source.policy.table[3] = 9, 0
    settings = {"init_from": saved(source), "exploration_initial_eps": 0}
    assert trained(rl.QLearning, "toys/Line-v0", 10, **settings).trainer.callback_metrics["train/success"] == 1
    assert trained(rl.QLearning, "toys/Line-v0", 2000, env_kwargs={"pay": -9}, **settings).evaluate(1)["success"] == 0


def test_small_rewards_are_learned_but_steer_only_after_a_success_or_the_schedule():
    agent = ready(episode([0, 9], 1, 0.1), mixing_episodes=10)
    agent.num_episodes = 4
    agent.train_target(new_stream(0))
    assert (agent.mixing, agent.act(0)) == (0, 1)
    agent.num_episodes = 10
    assert agent.mixing == 1
    agent = ready(episode([0, 9], success=True), mixing_episodes=10)
    agent.num_episodes = 4
    assert agent.mixing == 0.4


def test_the_visit_threshold_stops_storage_and_not_counting():
    agent = ready(*[episode([0, 1, 2], 1)] * 5, visit_threshold=3)
    assert (len(agent.memory), agent.counters.table.state_dict()["values"].sum()) == (6, 10)


@pytest.mark.parametrize("task", [{"pay": 0.01}, {"report": False}])
def test_cmae_walks_a_line_that_chance_would_not_whatever_it_pays_or_reports(task):
    agent = trained(rl.CMAE, "toys/Line-v0", 6000, env_kwargs={"length": 20, **task})
    assert agent.evaluate(3)["length"] == 20


def test_cmae_solves_push_box_and_it_stays_solved_after_the_ring_has_turned():
    agent = trained(rl.CMAE, PUSH_BOX, 200_000, repeat_probability=0.9, mixing_episodes=1500, buffer_size=30_000)
    assert (agent.mixing, agent.evaluate()["success"]) == (1, 1)
    assert agent.memory.state_dict()["span"][0] > 100_000


def test_three_agents_open_a_lock_through_pettingzoos_api():
    assert trained(rl.CMAE, Lock, 6000).evaluate(3)["returns"] == [1, 1, 1]
    assert trained(rl.QLearning, Lock, 6000).evaluate(3)["returns"] == [0, 0, 0]


def test_independent_learners_coordinate_on_a_short_lock():
    short = type("Short", (Lock,), {"stages": 2})
    assert trained(rl.QLearning, short, 4000).evaluate(3)["length"] == 2


def test_pettingzoos_own_game_trains():
    rps = pytest.importorskip("pettingzoo.classic.rps.rps")
    agent = trained(rl.CMAE, rps.parallel_env, 300)
    assert (agent.num_episodes, agent.act((3, 3)).shape) == (20, (2,))
    with pytest.raises(rl.SettingError, match="takes turns"):
        rl.CMAE(rps.env)


def test_q_learning_finds_the_shortest_way_along_the_cliff():
    agent = trained(rl.QLearning, "CliffWalking-v1", 12_000, learning_rate=0.5, exploration_initial_eps=0.1)
    assert agent.evaluate(2)["returns"] == [-13, -13]
    assert agent.policy(torch.tensor([36, 35])).tolist() == [0, 2]


def test_q_learning_is_the_textbook_loop_and_acts_on_each_update_at_once():
    seen = []

    class Watched(gym.Wrapper):
        def step(self, action):
            seen.append((self.unwrapped.s, action, *(outcome := self.env.step(action))[:3]))
            return outcome

    agent = trained(
        rl.QLearning, "CliffWalking-v1", 2000, wrappers=[Watched], count_bonus=0.5, exploration_initial_eps=0
    )
    q, n = np.zeros((48, 4)), np.zeros((48, 4))
    for state, action, after, reward, terminated in seen:
        assert q[state, action] == q[state].max()
        n[state, action] += 1
        target = reward + 0.5 / np.sqrt(n[state, action]) + (0 if terminated else 0.95 * q[after].max())
        q[state, action] = (1 - 0.1) * q[state, action] + 0.1 * target
    np.testing.assert_array_equal(agent.policy.q_values(np.arange(48)), q)


@BOTH
@pytest.mark.parametrize(("terminate", "value"), [(True, 1), (False, 2)])
def test_only_termination_stops_the_bootstrap(cls, terminate, value):
    task = {"observation_space": spaces.Discrete(1), "action_space": spaces.Discrete(1), "length": 1}
    agent = trained(cls, toys.Strict, 200, env_kwargs=task | {"terminate": terminate}, gamma=0.5, learning_rate=0.5)
    assert agent.policy.q_values(0) == pytest.approx([value])


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (rl.QLearning, {"count_bonus": 0.05}),
        (rl.CMAE, {"repeat_probability": 0.9, "mixing_episodes": 50, "space_episodes": 2, "buffer_size": 2000}),
    ],
)
def test_compiled_rules_and_the_collector_give_the_same_tables(cls, settings):
    task = {"env_kwargs": {"dense": True, "max_episode_steps": 200}, **settings}
    quick, general = (trained(cls, PASS, 12_100, compile=mode, **task) for mode in (True, False))
    assert quick.player.rules is not None is general.player.rules
    assert len(quick.policy.table) > 50
    assert_same(everything(quick), everything(general))
    assert quick.trainer.callback_metrics["train/return"] == general.trainer.callback_metrics["train/return"]


def test_rules_are_not_used_where_more_happens_in_a_step():
    class Paid(rl.envs.PassEnv):
        def step(self, action):
            return (lambda state, _, *rest: (state, 1.0, *rest))(*super().step(action))

    pay = [lambda env: gym.wrappers.TransformReward(env, lambda _: 1.0)]
    for env, wrappers in ((Paid, None), (PASS, pay)):
        assert trained(rl.QLearning, env, 20, wrappers=wrappers).policy.q_values([4, 4, 3, 3, 0]).any()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_resuming_restores_everything_and_tables_stay_float64(precision):
    def make():
        L.seed_everything(0, verbose=False)
        sizes = {"buffer_size": 3000, "space_episodes": 2, "total_timesteps": 12_000, "round_timesteps": 1000}
        return rl.CMAE(PUSH_BOX, env_kwargs={"dense": True}, repeat_probability=0.9, eval_episodes=0, **sizes)

    unbroken, path = fit(make()), saved(fit(make(), max_steps=6))
    resumed = fit(rl.load(path), precision=precision)
    assert_same(everything(resumed), everything(unbroken))
    assert weights(resumed)["policy._extra_state"]["table"]["values"].dtype == torch.float64
    assert_same(weights(copy.deepcopy(resumed.policy)), weights(unbroken.policy))
    for changed in ({"buffer_size": 99}, {"restricted_spaces": "full"}, {"count_actions": False}):
        with pytest.raises(rl.CheckpointError, match=next(iter(changed))):
            fit(rl.load(path, **changed))


def test_a_checkpoint_without_memory_keeps_the_solution_and_says_so(caplog):
    agent = trained(rl.CMAE, "toys/Line-v0", 2000, save_memory=False)
    resumed = fit(rl.load(saved(agent), total_timesteps=2500))
    assert (len(resumed.memory), resumed.evaluate(1)["length"], caplog.text.count("no memory")) == (500, 10, 1)
    agent.total_timesteps = 2500
    assert (len(fit(agent).memory), caplog.text.count("no memory")) == (2500, 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"restricted_spaces": "levels", "space_selection": "lowest"},
        {"restricted_spaces": "pairs", "range_free": True},
        {"restricted_spaces": [[4], [0, 1]], "goal_candidates": None},
        {"restricted_spaces": "full", "count_actions": False, "mixing_episodes": None},
        {"n_envs": 3},
    ],
)
def test_in_every_mode_the_team_returns_to_its_goal(settings):
    agent = trained(rl.CMAE, PASS, 4500, space_episodes=3, **settings)
    assert sum(agent.selection.wins) == 5
    assert agent.trainer.callback_metrics["train/goal_reached"] == 1


@BOTH
@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        (spaces.Discrete(3, start=-1), spaces.Discrete(4, start=2), {}),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.MultiDiscrete([2, 5, 3], start=[1, 0, -1]), {"n_envs": 3}),
        (spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Box(-2, 2, (2,), np.int8)), spaces.MultiBinary(2), {}),
        (spaces.MultiDiscrete([1000] * 12), spaces.MultiDiscrete([3] * 6), {}),
    ],
)
def test_any_discrete_spaces_and_masks_work(cls, observations, actions, settings):
    masked = not isinstance(actions, spaces.MultiBinary)
    task = {"observation_space": observations, "action_space": actions, "masked": masked}
    agent = trained(cls, toys.Strict, 120, env_kwargs=task, **settings)
    assert agent.num_episodes == 24
    assert agent.evaluate(2)["return"] == 5
    assert actions.contains(agent.act(observations.sample()))


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_stored_episodes_are_connected_in_every_autoreset_mode(mode):
    env = gym.vector.SyncVectorEnv([lambda: gym.make("toys/Line-v0", length=3)] * 3, autoreset_mode=mode)
    memory = trained(rl.CMAE, env, 900).memory
    steps = memory.steps.take(memory.slots())
    assert (steps.next_key == (steps.key + 1) * steps.action[:, 0]).all()
    assert (steps.key == np.roll(steps.next_key, 1) * (steps.time > 0)).all()
    assert (steps.success == (steps.next_key == 3)).all()
    assert steps.success.sum() > 30


def test_tensorboard_shows_the_spaces_the_goal_and_the_visited_cells():
    logger = TensorBoardLogger(".")
    agent = fit(rl.CMAE(PASS, total_timesteps=9000, eval_episodes=1), logger=logger)
    events = EventAccumulator(logger.log_dir).Reload()
    last = {tag.removeprefix("train/"): events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert {"steps_to_goal", "new_pairs", "mixing", "space_level"} < set(last)
    steps = agent.memory.steps.take(agent.memory.slots())
    assert (last["space"], last["coverage"]) == (agent.selection.chosen, len({*steps.key, *steps.next_key}))
    assert last["space_entropy"] == pytest.approx(agent.selection.entropy(agent.selection.chosen))
    assert "| door |" in str(events.Tensors("train/spaces/text_summary")[-1].tensor_proto)
    assert "x1=" in str(events.Tensors("train/goal/text_summary")[-1].tensor_proto)
    picture = np.array(Image.open(io.BytesIO(events.Images("train/visits/x2-y2")[-1].encoded_image_string)))
    coloured = np.argwhere((picture[24:264:8, 60:300:8] != 235).any(-1))  # the 30×30 cells, without the axes
    assert {(x, y) for y, x in coloured} == set(map(tuple, steps.state[:, 2:4]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "discrete observations.*DiscretizeObservation"),
        ({"env": "Pendulum-v1"}, "cannot take actions"),
        ({"learning_rate": 2}, "learning_rate must be a number from 0 to 1"),
        ({"restricted_spaces": "trees"}, "one of 'tree'"),
        ({"restricted_spaces": [[0, 5]]}, "variables from 0 to 4"),
        ({"restricted_spaces": "full", "max_level": 1}, "leaves none"),
        ({"env": Line, "restricted_spaces": "levels"}, "agent_variables"),
        ({"target_replay": "best"}, "target_replay"),
        ({"mixing_episodes": 0}, "mixing_episodes"),
        ({"buffer_size": 10**12}, "would take"),
        ({"compile": True, "n_envs": 2}, "n_envs=1"),
        ({"env_kwargs": {"dense": "yes"}}, "dense must be true or false"),
        ({"env": lambda: toys.Strict(spaces.Discrete(2), spaces.MultiDiscrete([5] * 6))}, "count_actions=False"),
        ({"env": lambda: rl.envs.CompiledEnv(lambda state, action: 0, [0], [2], [2])}, "numba.njit"),
        ({"env": lambda: rl.envs.CompiledEnv(numba.njit(lambda state, action: 0), [0], [2], [2])}, "must return"),
    ],
)
def test_wrong_settings_are_refused_before_the_first_step(settings, message):
    with pytest.raises(rl.SettingError, match=message):
        fit(rl.CMAE(**{"env": PASS, **settings}))


@numba.njit
def faulty_rules(state, action):
    state[0] += 1
    return np.nan if state[1] else 0.0, False, False


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(("nan", "message"), [(0, "outside its observation_space"), (1, "non-finite reward")])
def test_a_faulty_environment_stops_the_run(compile, nan, message):
    with pytest.raises(rl.TrainingError, match=message):
        trained(rl.QLearning, lambda: rl.envs.CompiledEnv(faulty_rules, [0, nan], [5], [2]), 99, compile=compile)
