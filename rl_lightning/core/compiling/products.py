"""Which library multiplies matrices. The choice never rests on a timing, so that a seed has one result."""

import functools
from collections.abc import Callable
from types import NotImplementedType
from typing import Literal

import torch
from torch import Tensor

# A run that began in a checkpoint of format 1 keeps the forms of that release, so that it resumes bit for bit.
Products = Literal["format 1", "blas", "onednn"]
# A call of oneDNN costs about 20 µs more than one of BLAS, which smaller products do not repay.
_FEWEST_MULTIPLICATIONS, _SHORTEST_SIDE = 2**21, 32
_THIN, _MOST_THIN_MULTIPLICATIONS = 4, 2**19


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def best_products() -> Products:
    """oneDNN on AMD processors with AVX-512, which torch's BLAS, MKL, leaves unused there."""
    features = torch.cpu.get_capabilities()
    amd = features.get("sse4a")  # which no processor of Intel's has
    return "onednn" if amd and features.get("avx512_f") and has_onednn() else "blas"


def suits_onednn(rows: int, inner: int, columns: int) -> bool:
    return rows * inner * columns >= _FEWEST_MULTIPLICATIONS and min(rows, inner, columns) >= _SHORTEST_SIDE


def _onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")


# An operator of our own, since Inductor takes torch's only with constant weights.
torch.library.define("rl_lightning::onednn_mm", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("rl_lightning::onednn_mm", "cpu", _onednn_mm)
torch.library.register_fake("rl_lightning::onednn_mm", lambda left, right: left.new_empty(len(left), right.shape[1]))


def _as_sums(left: Tensor, right: Tensor) -> Tensor:
    return functools.reduce(torch.add, (left[:, i, None] * right[i] for i in range(left.shape[1])))


def _thin_product(left: Tensor, right: Tensor) -> Tensor | None:
    """The products of first and last layers as sums, which fuse with their neighbours and call no library."""
    (rows, inner), columns = left.shape, right.shape[1]
    if min(rows, inner, columns) > _THIN or rows * inner * columns > _MOST_THIN_MULTIPLICATIONS:
        return None
    left, right = left.float(), right.float()
    if inner <= _THIN:
        return _as_sums(left, right)
    if columns <= _THIN:
        return torch.stack([(left * right[:, i]).sum(1) for i in range(columns)], 1)
    return torch.stack([(left[i, :, None] * right).sum(0) for i in range(rows)])


def _product(left: Tensor, right: Tensor, *, products: Products) -> Tensor | NotImplementedType:
    if not _is_ours(left, products):
        return NotImplemented
    if left.dtype == torch.bfloat16:  # which torch sends to oneDNN itself, however small
        return NotImplemented if (thin := _thin_product(left, right)) is None else thin.bfloat16()
    if left.shape[1] <= 2:
        return _as_sums(left, right)
    if right.shape[1] <= 8 < left.shape[0] and left.stride(0) == 1:  # a first layer's gradient, at which BLAS is slow
        return torch.mm(right.t(), left.t()).t()
    if products == "onednn" and has_onednn() and suits_onednn(len(left), *right.shape):
        return torch.ops.rl_lightning.onednn_mm(left.contiguous(), right)
    return NotImplemented


def _product_plus(
    bias: Tensor, left: Tensor, right: Tensor, *, products: Products, **scales: float
) -> Tensor | NotImplementedType:
    if scales or not _is_ours(left, products):
        return NotImplemented
    product = _product(left, right, products=products)  # the bias stays apart: BLAS would first copy it into every row
    return (torch.mm(left, right) if product is NotImplemented else product) + bias


def _is_ours(left: Tensor, products: Products) -> bool:
    return left.is_cpu and (left.dtype == torch.float32 or (left.dtype == torch.bfloat16 and products != "format 1"))


def decompositions(products: Products) -> dict[torch._ops.OpOverload, Callable]:
    """What a graph holds in place of torch's matrix products."""
    forms: dict = {torch.ops.aten.mm.default: _product, torch.ops.aten.addmm.default: _product_plus}
    return {op: functools.partial(form, products=products) for op, form in forms.items()}
