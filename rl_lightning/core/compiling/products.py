"""Which library multiplies matrices. The choice never rests on a timing, so that a seed has one result."""

import functools
from collections.abc import Callable
from types import NotImplementedType
from typing import Literal

import torch
from torch import Tensor

Products = Literal["blas", "onednn"]
# A call of oneDNN costs about 20 µs more than one of BLAS, which smaller products do not repay.
_FEWEST_MULTIPLICATIONS, _SHORTEST_SIDE = 2**21, 32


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


def _product(left: Tensor, right: Tensor, *, onednn: bool) -> Tensor | NotImplementedType:
    if not left.is_cpu or left.dtype != torch.float32:
        return NotImplemented
    if left.shape[1] <= 2:  # as sums, which fuse with their neighbours
        return functools.reduce(torch.add, (left[:, i, None] * right[i] for i in range(left.shape[1])))
    if right.shape[1] <= 8 < left.shape[0] and left.stride(0) == 1:  # a first layer's gradient, at which BLAS is slow
        return torch.mm(right.t(), left.t()).t()
    if onednn and suits_onednn(len(left), *right.shape):
        return torch.ops.rl_lightning.onednn_mm(left.contiguous(), right)
    return NotImplemented


def _product_plus(
    bias: Tensor, left: Tensor, right: Tensor, *, onednn: bool, **scales: float
) -> Tensor | NotImplementedType:
    if scales or not left.is_cpu or left.dtype != torch.float32:
        return NotImplemented
    product = _product(
        left, right, onednn=onednn
    )  # the bias stays apart, since BLAS would first copy it into every row
    return (torch.mm(left, right) if product is NotImplemented else product) + bias


def decompositions(products: Products) -> dict[torch._ops.OpOverload, Callable]:
    """What a graph holds in place of torch's matrix products."""
    forms: dict = {torch.ops.aten.mm.default: _product, torch.ops.aten.addmm.default: _product_plus}
    return {op: functools.partial(form, onednn=products == "onednn" and has_onednn()) for op, form in forms.items()}
