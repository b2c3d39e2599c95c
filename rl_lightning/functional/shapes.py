"""A guard against silent broadcasting, such as [batch] against [batch, 1]."""

from torch import Tensor


def same_shape(**tensors: Tensor) -> None:
    """Raise unless all tensors have one shape."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These must have one shape: {shapes}.")
