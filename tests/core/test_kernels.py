"""Kernels: what tells them apart, their cache, and the library that multiplies in them."""

import copy

import lightning as L
import pytest
import torch

import rl_lightning as rl
from rl_lightning.core.compiling import cache, kernel, onednn, products
from rl_lightning.core.compiling.fingerprints import fingerprint
from rl_lightning.core.compiling.kernel import Kernel
from rl_lightning.core.compiling.tracing import Graph
from tests.conformance.cases import make
from tests.helpers import ROOT, assert_same, fit, saved, weights


def scaled(factor=2.0, table=(1.0, 2.0), order=(0, 1), dim=0):
    return lambda x: [(x[order[0]] - x[order[1]] * factor * torch.tensor(table)).sum(dim) + torch.rand(2)]


def test_a_fingerprint_tells_computations_apart_and_ignores_the_data():
    inputs, stream = [torch.rand(2, 2), torch.rand(2, 2)], torch.get_rng_state()
    others = [scaled(factor=2.0000001), scaled(table=(1.0, 3.0)), scaled(order=(1, 0)), scaled(dim=1)]
    prints = [fingerprint(function, inputs) for function in (scaled(), *others)]
    prints += [fingerprint(scaled(), each) for each in ([torch.ones(3, 2)] * 2, [x.double() for x in inputs])]
    prints.append(fingerprint(lambda x: [x[0].zero_()], inputs))
    assert len(set(prints)) == len(prints)
    assert fingerprint(scaled(), [torch.ones(2, 2), torch.zeros(2, 2)]) == prints[0]
    assert inputs[0].all()
    assert torch.equal(torch.get_rng_state(), stream)


def chain(x):
    """Products for brgemm, for the blocked kernel and for BLAS, of factors in either layout, and a change in place."""
    rows, small, large = x
    small.mul_(0.5)
    return [rows[:, :40] @ small.t(), rows.t()[:7] @ rows[:, :33], rows @ large, rows @ large[:, :1]]


@pytest.mark.native
def test_a_kernel_is_right_and_is_loaded_without_tracing_unless_it_is_damaged(monkeypatch):
    inputs = [torch.randn(33, 600), torch.randn(19, 40), torch.randn(600, 500)]
    expected = chain(changed := [tensor.clone() for tensor in inputs])

    def check():
        own = [tensor.clone() for tensor in inputs]
        assert_same([Kernel(chain, own, "onednn", "it")(own), own], [expected, changed], 2e-4)

    check()
    monkeypatch.setattr(kernel, "Graph", None)
    check()
    path = cache.path_for(fingerprint(chain, inputs), "onednn")
    whole = path.read_bytes()
    path = path.relative_to(path.parent).absolute()
    for content in (whole[:-100], whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:], b""):
        path.write_bytes(content)
        assert cache.load(path) is None
    path.write_bytes(whole)
    assert cache.load(path) is not None


def test_the_cache_keeps_kernels_of_other_processors_and_thread_counts_apart(monkeypatch):
    paths = [cache.path_for("a", "blas"), cache.path_for("b", "blas"), cache.path_for("a", "onednn")]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    paths.append(cache.path_for("a", "blas"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse2": True})
    assert len({*paths, cache.path_for("a", "blas")}) == 5


@pytest.mark.native
def test_a_kernels_results_outlast_its_next_call_though_it_keeps_its_buffers():
    def function(x):
        small, large = torch.stack([x[0].sum(1), torch.rand(8)]), (x[0][:, None] * x[0]).repeat(1, 1, 20)
        return [
            small,
            small[1:].t(),
            large,
            large[0, 0],
            x[0][2:],
            small.sum(),
            small[:0],
            x[0] @ x[0].t(),
            torch.rand(3),
        ]

    def three_calls(call):
        torch.manual_seed(1)
        return [call([torch.randn(8, 5)]) for _ in range(3)], torch.rand(1)

    assert_same(three_calls(Kernel(function, [torch.ones(8, 5)], "onednn", "it")), three_calls(function), 1e-5)


def multipliers(choice, dtype=torch.float32):
    inputs = [torch.ones(shape, dtype=dtype) for shape in ((33, 600), (19, 40), (600, 500))]
    names = [str(node.target).split(".")[:2] for node in Graph(chain, inputs, choice).module.graph.nodes]
    return [name[1] for name in names if name[-1] in ("mm", "brgemm", "linear")]


@pytest.mark.skipif(not onednn.has_brgemm(), reason="this build of torch has no oneDNN")
def test_the_size_of_a_product_chooses_its_kernel_and_a_missing_one_is_done_without(monkeypatch):
    assert multipliers("onednn") == ["brgemm", "brgemm", "linear", "mm"]
    assert multipliers("blas") == multipliers("format 1") == multipliers("format 1", torch.bfloat16) == ["mm"] * 4
    assert multipliers("blas", torch.bfloat16) == ["mm"] * 3
    monkeypatch.setattr(onednn, "has_brgemm", bool)
    assert multipliers("onednn") == ["mm", "mm", "linear", "mm"]
    monkeypatch.setattr(onednn, "has_linear", bool)
    assert multipliers("onednn") == ["mm"] * 4


@pytest.mark.parametrize("shape", [(9, 3, 20), (9, 20, 2), (1, 20, 9)])
def test_thin_products_in_bfloat16_are_products(shape):
    left, right = torch.randn(shape[:2]).bfloat16(), torch.randn(shape[1:]).bfloat16()
    (found,) = Graph(lambda x: [x[0] @ x[1]], [left, right]).module(left, right)
    assert_same(found, left @ right, 0.01)


@pytest.mark.parametrize(
    ("features", "choice"), [(["sse4a", "avx512_f"], "onednn"), (["sse4a", "avx2"], "blas"), (["avx512_f"], "blas")]
)
def test_the_processor_chooses_the_library_and_a_checkpoint_keeps_it(features, choice, monkeypatch):
    monkeypatch.setattr(onednn, "has_linear", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert products.best_products() == choice
    path = saved(fit(make("DQN"), max_steps=10))
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert fit(rl.load(path)).update.products == choice


@pytest.mark.native
def test_a_run_from_format_1_keeps_its_kernels(monkeypatch):
    monkeypatch.setattr(Graph, "build", lambda graph, *args: lambda inputs: graph.module.code)
    assert "copied" not in Kernel(scaled(), inputs := [torch.ones(2, 2)] * 2, "format 1", "it")(inputs)
    assert fit(rl.load(ROOT / "tests/formats/v1/last.ckpt")).updaters[0].products == "format 1"


@pytest.mark.parametrize("mode", [False, True])
def test_many_updates_are_the_single_ones_and_are_read_together(mode):
    def updated(at_once):
        agent = make("PPO", compile=mode)
        agent.update.start()
        rollout, logged = next(agent.experience()), agent.run.statistics._sums
        batches, values = list(agent.minibatches(rollout, 8)), {"clip_range": 0.2, "clip_range_vf": 0, "ent_coef": 0}
        if at_once:
            agent.update.many(batches, **values)
            assert ("loss/total" in logged) != mode  # only the CPU's eager updates are read as they go
            agent.update.read()
        else:
            losses = [agent.update(batch, **values)["loss"] for batch in batches]
            assert logged["loss/total"] == [sum(losses), 2]
        return weights(agent), dict(logged)

    assert_same(updated(True), updated(False))


def test_a_rollouts_advantages_are_the_same_in_one_kernel_and_follow_a_changed_discount():
    def rollouts(mode):
        agent = make("PPO", compile=mode, env_kwargs={"max_episode_steps": 3})
        agent.update.start()
        first = next(agent.experience())
        agent.gamma, agent.gae_lambda = 0.5, 0.25
        return [dict(first), dict(next(agent.experience()))], agent._rollouts.compiled is not None

    (eager, _), (compiled, in_a_kernel) = rollouts(False), rollouts(True)
    assert in_a_kernel
    assert_same(compiled, eager, 1e-5)


def test_a_compiled_loss_that_is_not_finite_is_refused_before_the_next_step():
    agent = make("PPO", compile=True, target_kl=None)
    agent.critic.layers[-1].bias.data.fill_(torch.inf)
    with pytest.raises(rl.TrainingError, match=r"At step 16: the total loss is nan, in update 1\."):
        fit(agent)


def test_an_agent_with_kernels_can_be_copied_in_the_middle_of_its_run():
    class Copying(L.Callback):
        def on_train_batch_end(self, trainer, agent, *args):
            self.copy = copy.deepcopy(agent)

    agent = fit(make("PPO", compile=True), callbacks=[copying := Copying()], max_steps=1)
    assert_same(weights(copying.copy), weights(agent))
