"""Finished kernels for the CPU, kept beside Inductor's own cache. Loading one needs neither tracing nor Inductor."""

import functools
import hashlib
import os
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from rl_lightning.core.compiling import onednn
from rl_lightning.core.compiling.fingerprints import Function
from rl_lightning.core.compiling.products import Products


@functools.cache
def _recipe() -> list[bytes]:
    """The code that decides how a graph is recorded and built."""
    names = "tracing.py", "products.py", "onednn.py", "shims.py", "shims.h"
    return [Path(__file__).with_name(name).read_bytes() for name in names]


def path_for(fingerprint: str, products: Products) -> Path:
    """Machines of a cluster may share the cache, so the name stands for the processor's features too."""
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    machine = features, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("TORCHINDUCTOR_CPP", "AOT_IND")))
    build = torch.__version__, torch.version.git_version, torch.are_deterministic_algorithms_enabled(), variables
    key = hashlib.sha256(
        repr((fingerprint, products, onednn.has_linear(), onednn.has_brgemm(), machine, build, _recipe())).encode()
    ).hexdigest()
    return Path(cache_dir(), "rl_lightning", f"{key}.zip")


def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=cache_dir(), ignore_cleanup_errors=True)


def _open(library: Path) -> Function:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run


def load(path: Path) -> Function | None:
    """The kernel, unless it is absent or damaged. An archive's checksums keep damaged code from running."""
    with suppress(Exception), zipfile.ZipFile(path) as archive, _scratch() as folder:
        library, *_ = (Path(archive.extract(name, folder)) for name in archive.namelist())
        return _open(library)
    return None


def store(path: Path, build: Callable[[Path], Path]) -> Function:
    """The kernel that `build(folder)` makes. It is kept if the cache has room."""
    with _scratch() as folder:
        library, packed = build(Path(folder)), Path(folder, path.name)
        kernel = _open(library)
        with suppress(OSError):
            with zipfile.ZipFile(packed, "w") as archive:
                # The second file, if there is one, lists the operations that the library hands back to torch.
                for file in filter(Path.exists, (library, library.with_suffix(".json"))):
                    archive.write(file, file.name)
            path.parent.mkdir(exist_ok=True)
            packed.replace(path)
        return kernel
