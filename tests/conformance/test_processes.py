"""DDP, signals and exact resume, in real processes. One pair of runs serves all agents, since a start costs seconds."""

import itertools

import pytest
import torch

from tests.conformance.cases import BUDGET, CASES, having
from tests.conformance.processes import COMPILED_ON_TWO_RANKS, MIXED_ON_TWO_RANKS, STOP_AFTER_ROUNDS
from tests.helpers import assert_same, python

pytestmark = pytest.mark.xdist_group("processes")


@pytest.fixture(params=CASES)
def name(request):
    return request.param


def on_gpus(n):
    marks = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < n, reason=f"needs {n} GPU(s)")]
    return pytest.param((n, "gpu"), marks=[*marks, pytest.mark.xdist_group(f"{n}-gpu")], id=f"{n}-gpu")


def outcomes(devices, accelerator, folder):
    for phase in ("first", "second"):
        output = python("-m", "tests.conformance.processes", folder, devices, accelerator, phase)
        assert "not exactly" not in output
    return lambda name, label: [torch.load(folder / f"{name}-{label}-{rank}.pt") for rank in range(devices)]


@pytest.fixture(scope="module", params=[pytest.param((1, "cpu"), id="1-cpu"), on_gpus(1)])
def one_rank(request, tmp_path_factory):
    return outcomes(*request.param, tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module", params=[pytest.param((2, "cpu"), id="2-cpu"), on_gpus(2)])
def two_ranks(request, tmp_path_factory):
    return outcomes(*request.param, tmp_path_factory.mktemp("two"))


def assert_exact_resume(runs, name):
    for unbroken, stopped, resumed in zip(
        *(runs(name, label) for label in ("unbroken", "stopped", "resumed")), strict=True
    ):
        assert stopped["rounds"] == STOP_AFTER_ROUNDS < unbroken["rounds"]
        if CASES[name].whole_episodes:  # a resume leaves out the rounds that the last episode had already covered
            assert stopped["rounds"] < resumed["rounds"] <= unbroken["rounds"]
        else:
            assert resumed["rounds"] == unbroken["rounds"]
        assert_same(resumed["weights"], unbroken["weights"])


def test_resume_in_a_new_process_is_exact(one_rank, name):
    assert_exact_resume(one_rank, name)


def test_resume_on_two_ranks_is_exact(two_ranks, name):
    assert_exact_resume(two_ranks, name)


def test_sigterm_to_one_rank_stops_both(two_ranks, name):
    assert [rank["status"] for rank in two_ranks(name, "stopped")] == [143, 0]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *itertools.product(CASES, ["unbroken"]),
        *itertools.product(MIXED_ON_TWO_RANKS, ["bf16"]),
        *itertools.product(having("plays_toy_task"), ["uneven"]),
    ],
)
def test_ranks_finish_with_equal_weights(two_ranks, name, label):
    first, second = two_ranks(name, label)
    assert_same(first["weights"], second["weights"])
    assert first["weights"]["_extra_state"] == BUDGET


def test_every_environment_of_every_rank_differs(two_ranks, name):
    first = torch.cat([rank["first"] for rank in two_ranks(name, "unbroken")])
    assert len(first.unique(dim=0)) == 4


@pytest.mark.parametrize("name", COMPILED_ON_TWO_RANKS)
def test_compiled_and_eager_agree_on_two_ranks(two_ranks, name):
    first, second = two_ranks(name, "compiled")
    assert set(first["compiled"]) == {True}
    assert_same(first["weights"], second["weights"])
    assert_same(first["weights"], two_ranks(name, "unbroken")[0]["weights"], 1e-3)
