"""Building a kernel takes 10 to 30 seconds, so most tests run the graph from which it would be built."""

import torch

from rl_lightning.core.compiling.kernel import Kernel
from rl_lightning.core.compiling.tracing import Graph

_build, _graphs = Kernel._build, {}


def _replay(kernel, inputs, products, cuda_graph):
    if not inputs[0].is_cpu:
        return _build(kernel, inputs, products, cuda_graph)
    if (key := (kernel._fingerprint, products)) not in _graphs:
        graph = Graph(kernel._function, inputs, products)
        kernel.require_unchanged(inputs)
        _graphs[key] = torch.no_grad()(graph.module)
    return lambda tensors: _graphs[key](*tensors)


def replay_kernels(monkeypatch):
    monkeypatch.setattr(Kernel, "_build", _replay)
