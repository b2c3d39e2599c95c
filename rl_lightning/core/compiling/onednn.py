"""oneDNN's matrix products as operators that Inductor can compile. torch has both, but Inductor calls neither."""

import ctypes
import functools
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

# at::native::cpublas::brgemm for float32, which runs a kernel that oneDNN generates for the sizes. It has no binding.
BRGEMM_SYMBOL = "_ZN2at6native7cpublas6brgemmEllllllbPKfS3_Pfb"


def has_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@functools.cache
def has_brgemm() -> bool:
    with suppress(OSError):
        library = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
        return has_linear() and hasattr(ctypes.CDLL(str(library)), BRGEMM_SYMBOL)
    return False


def _linear(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")


for _name, _outside_a_library in (("rl_lightning::linear", _linear), ("rl_lightning::brgemm", torch.mm)):
    torch.library.define(_name, "(Tensor left, Tensor right) -> Tensor", tags=[torch.Tag.needs_exact_strides])
    torch.library.impl(_name, "cpu", _outside_a_library)
    torch.library.register_fake(_name, lambda left, right: left.new_empty(len(left), right.shape[1]))
BRGEMM = torch.ops.rl_lightning.brgemm.default


def linear(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32, blocked for the caches. Each call costs about 20 µs beside the arithmetic."""
    return torch.ops.rl_lightning.linear(left.contiguous(), right)


def brgemm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32, with no such cost, and no blocking. Only a cached library calls oneDNN."""
    return BRGEMM(left.contiguous(), right.contiguous())
