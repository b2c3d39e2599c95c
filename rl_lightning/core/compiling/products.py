"""Which library multiplies matrices. The choice never rests on a timing, so that a seed has one result."""

import functools
from collections.abc import Callable
from types import NotImplementedType
from typing import Literal

import torch
from torch import Tensor

from rl_lightning.core.compiling import onednn

# A run that began in a checkpoint of format 1 keeps the forms of that release, so that it resumes bit for bit.
Products = Literal["format 1", "blas", "onednn"]
_MOST_UNBLOCKED = 2**18  # elements of the right factor, which then stays in the second cache
_FEWEST_MULTIPLICATIONS, _SHORTEST_SIDE = 2**21, 32  # that repay a call of `onednn.linear`
_THIN, _MOST_THIN_MULTIPLICATIONS = 4, 2**19


def best_products() -> Products:
    """oneDNN on AMD processors with AVX-512, which torch's BLAS, MKL, leaves unused there."""
    features = torch.cpu.get_capabilities()
    amd = features.get("sse4a")  # which no processor of Intel's has
    return "onednn" if amd and features.get("avx512_f") and onednn.has_linear() else "blas"


def _onednn_product(left: Tensor, right: Tensor) -> Tensor | NotImplementedType:
    (rows, inner), columns = left.shape, right.shape[1]
    if inner * columns <= _MOST_UNBLOCKED and min(rows, columns) > 1 and onednn.has_brgemm():
        return onednn.brgemm(left, right)
    large = rows * inner * columns >= _FEWEST_MULTIPLICATIONS and min(rows, inner, columns) >= _SHORTEST_SIDE
    return onednn.linear(left, right) if large and onednn.has_linear() else NotImplemented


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
    return _onednn_product(left, right) if products == "onednn" else NotImplemented


def _product_plus(
    bias: Tensor, left: Tensor, right: Tensor, *, products: Products, **scales: float
) -> Tensor | NotImplementedType:
    if scales or not _is_ours(left, products):
        return NotImplemented
    return torch.mm(left, right) + bias  # the bias stays apart, since BLAS would first copy it into every row


def _is_ours(left: Tensor, products: Products) -> bool:
    return left.is_cpu and (left.dtype == torch.float32 or (left.dtype == torch.bfloat16 and products != "format 1"))


def decompositions(products: Products) -> dict[torch._ops.OpOverload, Callable]:
    """What a graph holds in place of torch's matrix products."""
    forms: dict = {torch.ops.aten.mm.default: _product, torch.ops.aten.addmm.default: _product_plus}
    return {op: functools.partial(form, products=products) for op, form in forms.items()}
