"""oneDNN's matrix products as operators that Inductor can compile. torch has both, but Inductor calls neither."""

import ctypes
import functools
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

# at::native::cpublas::brgemm for float32, which runs a kernel that oneDNN generates for the sizes. It has no binding.
_BRGEMM = "_ZN2at6native7cpublas6brgemmEllllllbPKfS3_Pfb"
_DECLARATION = f"""void brgemm(
    int64_t rows, int64_t columns, int64_t inner, int64_t left_stride, int64_t right_stride, int64_t result_stride,
    bool add, const void* left, const void* right, void* result, bool packed) asm("{_BRGEMM}")"""
_SHIM = """AOTITorchError aoti_torch_cpu_brgemm(AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle* out) {
    int64_t *left_sizes, *right_sizes;
    void *a, *b, *c;
    if (aoti_torch_get_sizes(left, &left_sizes) || aoti_torch_get_sizes(right, &right_sizes)) return AOTI_TORCH_FAILURE;
    const int64_t inner = left_sizes[1], sizes[] = {left_sizes[0], right_sizes[1]}, strides[] = {right_sizes[1], 1};
    if (aoti_torch_empty_strided(2, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), -1, out)
        || aoti_torch_get_data_ptr(left, &a) || aoti_torch_get_data_ptr(right, &b) || aoti_torch_get_data_ptr(*out, &c))
        return AOTI_TORCH_FAILURE;
    brgemm(sizes[0], sizes[1], inner, inner, sizes[1], sizes[1], false, a, b, c, false);
    return AOTI_TORCH_SUCCESS;
}"""


def has_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@functools.cache
def has_brgemm() -> bool:
    with suppress(OSError):
        return has_linear() and hasattr(ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")), _BRGEMM)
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
    """`left @ right` in float32, with no such cost, and no blocking. Only a library built with `shims` calls oneDNN."""
    return BRGEMM(left.contiguous(), right.contiguous())


def shims() -> dict[torch._ops.OpOverload, list[str]]:
    """Inductor's `custom_ops_to_c_shims`, which it copies into a library's source."""
    return {BRGEMM: [_DECLARATION, _SHIM]}
