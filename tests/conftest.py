import gc
import logging
import os

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"  # child processes inherit it, and so compute bit for bit alike
os.environ["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"  # of the code between a kernel's loops: it builds sooner

import lightning as L  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from tests import replaying  # noqa: E402

gc.freeze()
torch.set_num_threads(1)
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    L.seed_everything(0, verbose=False)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="build every kernel as native code, and run the slow tests")


@pytest.fixture(autouse=True)
def brief_unless_full(request, monkeypatch):
    full = request.config.getoption("--full")
    if request.node.get_closest_marker("slow") and not full:
        pytest.skip("runs with --full")
    if request.path.parent.name == "standin" or not (full or request.node.get_closest_marker("native")):
        replaying.replay_kernels(monkeypatch)
