"""Runs the library's small networks in NumPy, over views of their weights, for a fifth of torch's cost per call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from rl_lightning.batch import Observation
from rl_lightning.networks.encoders import MLP, PerKey
from rl_lightning.networks.layers import BatchRenorm, Dueling, WithInputs
from rl_lightning.networks.models import Features, Network
from rl_lightning.networks.moments import Standardizer
from rl_lightning.networks.preprocessing import OneHot, Preprocessor, Values

Step = Callable[[Any], Any]  # each takes and gives either an array or a dictionary of them

# Multiplications in one layer, beyond which NumPy's BLAS starts threads of its own and torch is as fast.
_LARGEST_PRODUCT = 2**18


class _NoView(Exception):
    pass


def numpy_forward(*modules: nn.Module) -> tuple[Step, int] | None:
    """The modules in sequence as a NumPy function, and the largest batch that it suits.

    The function follows in-place changes of the weights. It is `None` if a module is not of a known kind, has
    hooks, or is not float32 on the CPU.
    """
    try:
        steps = [step for module in modules for step in _steps(module)]
    except _NoView:
        return None
    largest = max((weight.numel() for module in modules for weight in module.parameters()), default=1)
    return _chain(steps), _LARGEST_PRODUCT // largest


def _chain(steps: list[Step]) -> Step:
    def forward(value: Observation) -> Observation:
        for step in steps:
            value = step(value)
        return value

    return forward


def _view(tensor: Tensor | None) -> np.ndarray:
    if tensor is None or not tensor.is_cpu or (tensor.is_floating_point() and tensor.element_size() != 4):
        raise _NoView
    return tensor.detach().numpy()


def _steps(module: Any) -> list[Step]:
    kind = type(module)  # exact, since a subclass may compute something else
    if module._forward_hooks or module._forward_pre_hooks:
        raise _NoView
    if kind in (nn.Sequential, MLP, Network) or (kind is Features and module.part is None):
        return [step for child in module._modules.values() for step in _steps(child)]
    if kind is nn.Linear or (kind is Dueling and module.atoms == 1):
        return [_linear(_view(module.weight).T, _view(module.bias)[None]), *([_dueling] if kind is Dueling else [])]
    if kind is WithInputs:
        linear = _linear(_view(module.weight).T, _view(module.bias)[None])
        return [lambda x: np.concatenate([linear(x), x], -1)]
    if kind is BatchRenorm:
        shift, variance, gain, bias = map(_view, (module.running_mean, module.running_var, module.weight, module.bias))
        return [lambda x: (x - shift) * (gain / np.sqrt(variance + module.eps)) + bias]
    if kind is nn.ReLU:
        zero = np.zeros((), np.float32)
        return [lambda x: np.maximum(x, zero)]
    if kind is nn.Tanh:
        return [np.tanh]
    if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
        return [lambda x: x.reshape(len(x), -1)]
    if kind is Standardizer:
        mean, scale, clip = _view(module.mean), _view(module.scale), module.clip
        return [lambda x: np.minimum(np.maximum((x - mean) * scale, -clip), clip)]
    if kind is Values and not module.scalar:
        to_float: Step = lambda x: x.astype(np.float32, copy=False)  # noqa: E731
        return [to_float, *(_steps(module.standardizer) if module.standardizer else [])]
    if kind is OneHot:
        return [_one_hot(_view(module.offsets), module.width)]
    if kind is Preprocessor and not module.nested:
        return _steps(module.steps[0])
    if kind in (Preprocessor, PerKey):
        children = module.steps if kind is Preprocessor else module.encoders
        entries = {key: _chain(_steps(child)) for key, child in zip(module.keys, children, strict=True)}
        if kind is Preprocessor:
            return [lambda x: {key: forward(x[key]) for key, forward in entries.items()}]
        return [lambda x: np.concatenate([forward(x[key]) for key, forward in entries.items()], -1)]
    raise _NoView


def _linear(weight: np.ndarray, bias: np.ndarray) -> Step:
    def forward(inputs: np.ndarray) -> np.ndarray:
        outputs = inputs.dot(weight)
        outputs += bias  # a row, which saves broadcasting for one environment
        return outputs

    return forward


def _dueling(outputs: np.ndarray) -> np.ndarray:
    advantage = outputs[:, 1:]
    return outputs[:, :1] + advantage - advantage.sum(-1, keepdims=True) / advantage.shape[1]


def _one_hot(offsets: np.ndarray, width: int) -> Step:
    def forward(observation: np.ndarray) -> np.ndarray:
        n = len(observation)
        vectors = np.zeros((n, width), np.float32)
        vectors[np.arange(n)[:, None], observation.reshape(n, -1).astype(np.int64) + offsets] = 1
        return vectors

    return forward
