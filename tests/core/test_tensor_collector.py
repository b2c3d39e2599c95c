import functools

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.core.bases import rollouts
from rl_lightning.core.collect.tensor_collector import TensorCollector
from rl_lightning.core.collect.tensor_vector import TensorVectorEnv
from rl_lightning.core.loop import statistics
from rl_lightning.memory.observations import to_numpy
from rl_lightning.networks import heads
from rl_lightning.networks.actions import actions_of
from tests import toys
from tests.conformance.cases import make
from tests.helpers import assert_same, fit, saved, trainer, weights
from tests.tensor_toys import ID, Corridor, TensorGuess

IN_TORCH = ["DQN", "PPO", "A2C", "REINFORCE", "SAC", "TD3"]
IN_NUMPY = ["DDPG", "DAgger", "GAIL", "BoltzmannQ", "Tabular"]  # by its noise, expert, reward, exploration or policy


@pytest.fixture
def numpy_steps(monkeypatch):
    calls, step = [], TensorVectorEnv.step
    monkeypatch.setattr(TensorVectorEnv, "step", lambda self, actions: calls.append(1) or step(self, actions))
    return calls


@pytest.mark.parametrize("name", IN_TORCH + IN_NUMPY)
def test_agents_learn_and_resume_exactly_whatever_the_rounds(name, numpy_steps):
    build = functools.partial(make, name, env=ID, eval_episodes=0)
    whole = fit(build())
    warm_up = getattr(whole, "learning_starts", 0) // 2
    assert len(numpy_steps) == warm_up if name in IN_TORCH else len(numpy_steps) >= 128
    assert_same(weights(fit(rl.load(saved(fit(build(), max_steps=10)), trust=True))), weights(whole))
    assert_same(weights(fit(build(round_timesteps=96))), weights(whole))
    scores = fit(build(total_timesteps=1500)).evaluate(20)
    assert scores["return"] > 0.8 * scores["length"]


KEEPS_THE_ORDER_OF_DRAWS = pytest.mark.skipif(torch.__version__ < "2.13", reason="Inductor reorders random draws")


def corridor(**settings):
    L.seed_everything(0, verbose=False)
    usual = {"n_envs": 3, "n_steps": 6, "batch_size": 18, "n_epochs": 1, "net_arch": [], "eval_episodes": 0}
    return rl.PPO(Corridor, **{**usual, "total_timesteps": 180, **settings})


def test_steps_keep_the_rules_and_episodes_add_up(monkeypatch):
    parts, episodes, flush = [], [], statistics.Statistics.flush
    monkeypatch.setattr(statistics.Statistics, "flush", lambda s, t, done: episodes.extend(done) or flush(s, t, done))
    agent = corridor(total_timesteps=900, round_timesteps=54)
    monkeypatch.setattr(agent.memory, "extend", lambda s, keep=agent.memory.extend: parts.append(s) or keep(s))
    fit(agent)
    steps = Batch.join([each.map(to_numpy) for each in parts]).map(lambda array: array.reshape(-1, 3, *array.shape[1:]))
    before, after, done = steps.observation, steps.next_observation, steps.terminated | steps.truncated
    assert (after["place"] == before["place"] + steps.action[..., 0] - 1).all()
    assert after["place"].min() == 0
    assert (after["song/0"] == before["song/0"] + steps.action[..., 1:]).all()
    assert (steps.terminated == (after["place"] == 4)).all()
    assert (steps.reward == after["place"] / 4).all()
    assert (before["place"][1:] == after["place"][:-1])[~done[:-1]].all()
    assert not before["song/0"][1:][done[:-1]].any()
    assert (steps.action_mask[..., 0, 0] == (before["place"] > 0)).all()
    assert not steps.action_mask[..., 1, 2].any()
    assert (steps.next_action_mask[..., 0, 0] == (after["place"] > 0)).all()
    expected, starts = [], [0, 0, 0]
    for time, i in np.argwhere(done).tolist():
        length = time + 1 - starts[i]
        assert steps.truncated[time, i] == (length == 6)
        expected.append((i, steps.reward[starts[i] : time + 1, i].sum(), length, steps.terminated[time, i]))
        starts[i] = time + 1
    assert [each[:4] for each in episodes] == expected
    assert {each[3] for each in expected} == {False, True}


def test_logs_are_those_of_a_gymnasium_environment():
    ours, theirs = (fit(make("DQN", env=env)).trainer.callback_metrics for env in (ID, "toys/Guess-v0"))
    assert ours.keys() == theirs.keys()
    assert ours["train/epsilon"] == theirs["train/epsilon"]
    assert fit(make("PPO", env=ID, max_episodes=5)).num_timesteps < 100
    assert fit(make("DQN", env=ID, warmup_episodes=4, warmup_max_steps=1)).learning_starts == 4


@pytest.mark.native
@KEEPS_THE_ORDER_OF_DRAWS
def test_masks_and_dictionaries_compile_with_the_policy():
    # The critic and the actor each join a one-hot vector to other entries, which Inductor gets wrong if left alone.
    compiled = fit(corridor(compile=True))
    assert_same(weights(compiled), weights(fit(corridor(compile=False))), 1e-4)
    assert_same(
        weights(fit(corridor(compile=True), saved(fit(corridor(compile=True), max_steps=3)))), weights(compiled)
    )


class Changing(L.Callback):
    def __init__(self, name, value):
        self.change, self.compiled = (name, value), []

    def on_train_batch_end(self, trainer, agent, *args):
        self.compiled.append(agent.run.collector.compiled is not None)
        if trainer.global_step == 3:
            agent.set_env_attr(*self.change)


@pytest.mark.parametrize(("name", "value", "stays"), [("pay", 3.0, True), ("end", 1.0, False)])
def test_a_kernel_follows_a_tensor_attribute_and_gives_way_for_another(name, value, stays, monkeypatch, caplog):
    monkeypatch.setattr(rollouts, "STEPS_THAT_REPAY_COMPILING", 1)
    build = functools.partial(make, "A2C", env=ID, env_kwargs={}, n_steps=1, total_timesteps=24)
    agent = fit(build(), callbacks=[changing := Changing(name, value)])
    assert changing.compiled == [True] * 3 + [stays] * 9
    assert ("Python value that changes" in caplog.text) != stays
    last = agent.memory.latest(1)
    assert (abs(last.reward) == 3).all() if stays else last.terminated.all()
    assert_same(weights(fit(build(), saved(fit(build(), callbacks=[changing], max_steps=6)))), weights(agent))


class Counting(TensorGuess):
    steps = 0

    def transition(self, state, action):
        self.steps += 1
        state, reward, ended = super().transition(state, action)
        return state, reward * (self.steps < 1000), ended


class Saving(Counting):
    pure = False

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class DrawingInNumPy(TensorGuess):
    def transition(self, state, action):
        return super().transition(-state if np.random.rand() < 1e-9 else state, action)


class Tallying(TensorGuess):
    def __init__(self):
        super().__init__()
        self.tally = {"steps": torch.zeros(())}

    def transition(self, state, action):
        self.tally["steps"] = self.tally["steps"] + 1
        return super().transition(state, action)


class OwnGenerator(TensorGuess):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def transition(self, state, action):
        return super().transition(state * torch.rand((), generator=self.generator), action)


class RandomMap(TensorGuess):
    def __init__(self):
        super().__init__()
        self.pay = torch.rand(())


class Branching(TensorGuess):
    def transition(self, state, action):
        return super().transition(state if action.any() else -state, action)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Counting, "changes its attribute steps"),
        (Tallying, "changes its attribute tally"),
        (DrawingInNumPy, "random numbers outside torch"),
        (OwnGenerator, "torch.Generator"),
        (Branching, "tracing"),
    ],
)
def test_an_impure_step_is_never_compiled(env, reason, monkeypatch, caplog):
    monkeypatch.setattr(rollouts, "STEPS_THAT_REPAY_COMPILING", 1)
    assert fit(make("PPO", env=env, total_timesteps=32)).num_timesteps == 32
    assert [reason in record.message for record in caplog.records if record.name == "rl_lightning"] == [True]
    with pytest.raises(rl.SettingError, match=reason):
        fit(make("PPO", env=env, compile=True))


def test_a_state_in_attributes_is_saved_by_its_state_dict(monkeypatch, caplog):
    monkeypatch.setattr(rollouts, "STEPS_THAT_REPAY_COMPILING", 1)

    class Counts(L.Callback):
        def on_train_end(self, trainer, agent):
            self.steps = agent.get_env_attr("steps")

    fit(make("PPO", env=Saving), saved(fit(make("PPO", env=Saving), max_steps=5)), callbacks=[counts := Counts()])
    assert counts.steps == [128]
    assert not caplog.text


@pytest.mark.parametrize(
    ("env", "name"), [(Counting, "steps"), (Tallying, "tally"), (OwnGenerator, "generator"), (RandomMap, "pay")]
)
def test_a_resume_tells_of_an_attribute_that_it_could_not_restore(env, name, caplog):
    fit(make("PPO", 1, env=env), saved(fit(make("PPO", env=env), max_steps=5)))
    assert f"not exactly as an unbroken one would: the environment's attribute {name}" in caplog.text


@pytest.mark.native
@KEEPS_THE_ORDER_OF_DRAWS
def test_kernels_follow_a_module_and_draw_the_eager_noise_in_its_order(monkeypatch):
    monkeypatch.setattr(rollouts, "STEPS_THAT_REPAY_COMPILING", 1)

    class Learned(TensorGuess):
        def transition(self, state, action):
            noise = torch.randn(len(state)) + torch.multinomial(torch.ones(len(state), 5), 1)[:, 0]
            after, _, ended = super().transition(state, action)
            return after, self.models["reward"](state)[:, 0] + noise + torch.empty(len(state)).uniform_(), ended

    class Training(L.Callback):
        def on_train_batch_end(self, trainer, agent, *args):
            agent.run.collector.env.task.models["reward"].bias.data += 10

    def rewards(mode):
        def env():
            (made := Learned()).models = {"reward": torch.nn.Linear(3, 1)}
            return made

        agent = make("A2C", env=env, env_kwargs={}, n_steps=2, total_timesteps=24, eval_episodes=0, compile=mode)
        return fit(agent, callbacks=[Training()]).memory.latest(2).reward

    assert_same(rewards("auto"), eager := rewards(False), 1e-4)
    assert eager.min() > 40


def test_commands_change_the_time_limit_and_lose_nothing():
    class Whole(Corridor):
        level = torch.tensor(0)

    agent = rl.PPO(Whole, n_steps=8, total_timesteps=32)
    agent.set_env_attr("max_episode_steps", 1)
    assert fit(agent).trainer.callback_metrics["train/length"] == 1
    assert trainer().test(agent)[0]["eval/length"] > 1  # which runs in inference mode
    agent.run.open()
    with pytest.raises(rl.SettingError, match=r"level is a torch.int64 tensor, which cannot hold 0\.5"):
        agent.set_env_attr("level", 0.5)


def test_the_checkup_steps_a_batch():
    mixing, scalar = spoiled(lambda s, r, t: (s, r - r.mean(), t)), spoiled(lambda s, r, t: (s, r.sum(), t))
    assert "depends on the others" in " ".join(rl.check_env(mixing).notes)
    assert "depends on the others" not in " ".join(rl.check_env(Corridor).notes + rl.check_env(ID).notes)
    assert "as its reward" in rl.check_env(scalar).problems[0]
    assert not rl.check_env(Tallying).exact_resume


def spoiled(change):
    class Spoiled(TensorGuess):
        def transition(self, state, action):
            return change(*super().transition(state, action))

    return Spoiled


@pytest.mark.parametrize("name", ["PPO", "DQN"])  # whose warm-up steps in NumPy
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, r, t: (s, r, t, t), r"Return \(state, reward, terminated\)"),
        (lambda s, r, t: (s, 1.0, t), r"a float as its reward.*Return a torch.float32 tensor \[2\]"),
        (lambda s, r, t: (s, r[:, None] + r, t), r"tensor \[2, 2\] as its reward"),
        (lambda s, r, t: (s, r, r), "float32 tensor .2. as terminated"),
        (lambda s, r, t: (s.double(), r, t), "float64 tensor .2, 3. as its next state"),
        (lambda s, r, t: (s, r / torch.arange(2).flip(0), t), "environment 1 gave a non-finite reward.* step 1 of an"),
        (lambda s, r, t: (s * torch.nan, r, t), "environment 0 gave .*finite.* step 1 of an episode of Spoiled"),
    ],
)
def test_what_would_be_misread_is_refused(name, change, message):
    with pytest.raises(rl.TrainingError, match=message):
        fit(make(name, env=spoiled(change), eval_episodes=0))


def keeping_a_goal(self, n, device, initial=Corridor.initial):
    self.goal = torch.rand(n)
    return initial(self, n, device)


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("action_mask", lambda self, s: torch.zeros(len(s["place"]), 5).bool(), "no legal action"),
        ("action_mask", lambda self, s: torch.ones(len(s["place"]), 5).bool(), "outside its discrete"),
        ("observation", lambda self, s: s, "Write a method observation"),
        ("initial", keeping_a_goal, "a new goal in initial"),
        ("initial", lambda self, n, device: (torch.zeros(n),), "a tuple from initial"),
    ],
)
def test_broken_masks_observations_and_starts_are_refused(method, replacement, message, monkeypatch):
    monkeypatch.setattr(Corridor, method, replacement)
    with pytest.raises(rl.TrainingError, match=message):
        fit(corridor())


def test_overrides_for_arrays_wrappers_and_callbacks_are_not_passed_over():
    class Left(rl.DQN):
        def explore(self, observation, action_mask):
            return np.zeros(2, np.int64)

    class Doubled(rl.DQN):
        def remember(self, step):
            super().remember(Batch(step, reward=2 * step.reward))

    class Watching(L.Callback):
        steps = 0

        def on_env_step(self, trainer, agent, step):
            self.steps += len(step.info)

    settings = {"n_envs": 2, "learning_starts": 0, "total_timesteps": 40, "eval_episodes": 0}
    assert not fit(Left(ID, **settings)).memory.latest(20).action.any()
    assert (abs(fit(Doubled(ID, **settings)).memory.latest(20).reward) == 2).all()
    tripled = [lambda env: gym.wrappers.TransformReward(env, lambda reward: 3 * reward)]
    assert (abs(fit(rl.DQN(ID, wrappers=tripled, **settings)).memory.latest(20).reward) == 3).all()
    fit(rl.DQN(ID, **settings), callbacks=[watching := Watching()])
    assert watching.steps == 40


@pytest.mark.parametrize("kind", [{}, {"prioritized": True}, {"n_steps": 3}])
def test_a_memory_of_tensors_gives_the_run_of_one_in_numpy(kind):
    def build(on_device):
        return make("TensorDQN", memory=rl.ReplayMemory(on_device=on_device, **kind), train_freq=3)

    agent = fit(build(True), saved(fit(build(True), max_steps=25)))
    assert torch.is_tensor(agent.memory.latest(1).action) == ("n_steps" not in kind)
    assert_same(weights(agent), weights(fit(build(False))))


@pytest.mark.parametrize("width", [3, 300])  # of which the second is stored by frames until tensors come
@pytest.mark.parametrize("seed", range(4))
def test_extending_a_memory_is_adding_its_steps(width, seed):
    rng, memories = np.random.default_rng(seed), [rl.ReplayMemory(on_device=bool(seed % 2)) for _ in range(2)]
    for memory in memories:
        memory.reserve(14, 2)
    for turn, rows in enumerate(rng.integers(1, 17, 6)):
        before, after = rng.random((2, 2 * rows, width), np.float32)
        flags = {name: rng.random(2 * rows) < 0.2 for name in ("terminated", "truncated")}
        steps = Batch(flags, observation=before, next_observation=after, action=rng.integers(9, size=2 * rows))
        for step in rollouts.each_step(Batch(steps, reward=before[:, 0]), 2):
            for memory in memories[: 1 + (turn < seed // 2)]:
                memory.add(step)
        if turn >= seed // 2:
            memories[1].expect_tensors(torch.device("cpu"))
            memories[1].extend(Batch(steps, reward=before[:, 0]).to(torch.device("cpu")))
        memories[1].load_state_dict(memories[1].state_dict())
        assert_same(*(dict(memory.latest(7).map(to_numpy)) for memory in memories))


BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("space", "build", "mask"),
    [
        (spaces.Discrete(3), functools.partial(heads.GreedyHead, epsilon=0.5), [True, True, False]),
        (spaces.Discrete(3), heads.CategoricalHead, [True, False, True]),
        (spaces.MultiDiscrete([3, 2]), heads.CategoricalHead, None),
        (BOX, functools.partial(heads.GaussianHead, log_std_init=-1, squash=True), None),
        (BOX, heads.SquashedGaussianHead, None),
        (BOX, heads.DeterministicHead, None),
        (spaces.Tuple([spaces.Discrete(3), BOX]), lambda actions: heads.DictHead(actions, heads.GaussianHead), None),
    ],
)
def test_heads_sample_in_torch_as_they_choose_in_numpy(space, build, mask):
    head, n = build(actions_of(space)), 20_000
    outputs, mask = torch.randn(head.size).repeat(n, 1), mask and torch.tensor([mask] * n)
    ours = head.sample(outputs, mask).detach().numpy()
    theirs = head.choose(outputs.numpy(), None if mask is None else mask.numpy(), np.random.default_rng(0))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for power in (1, 2):
        np.testing.assert_allclose((ours**power).mean(0), (theirs**power).mean(0), atol=0.04, rtol=0.03)


def test_only_a_bare_tensor_environment_gets_the_tensor_collector():
    for env, expected in ((ID, True), (toys.Guess, False), (lambda: gym.Wrapper(TensorGuess()), False)):
        agent = rl.PPO(env)
        assert isinstance(agent.run.open(), TensorCollector) == expected
        agent.run.close(keep=False)


def test_cloning_records_its_expert_and_is_evaluated_in_one():
    assert fit(make("BC", env=ID, total_timesteps=1200)).evaluate(20)["success"] > 0.9


def test_rounds_are_longer():
    agents = [rl.DQN(env, total_timesteps=10**7, learning_starts=10**4) for env in (ID, toys.Guess)]
    assert [fit(agent, max_steps=1).num_timesteps for agent in agents] == [2048, 256]
