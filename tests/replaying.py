"""Building a kernel takes 10 to 30 seconds, so most tests run the graph from which it would be built."""

import torch
from torch.utils import _pytree

from rl_lightning.core.compiling.kernel import Kernel
from rl_lightning.core.compiling.tracing import Graph

_build, _graphs = Kernel._build, {}


def _replay(kernel, inputs, products, cuda_graph):
    if inputs[0].is_cuda:
        return _build(kernel, inputs, products, cuda_graph)
    if (key := (kernel._fingerprint, products, inputs[0].device)) not in _graphs:
        graph = Graph(kernel._function, inputs, products)
        kernel.require_unchanged(inputs)
        values = _pytree.tree_leaves([node.meta.get("val") for node in graph.module.graph.nodes])
        devices = {value.device for value in values if isinstance(value, torch.Tensor)}
        assert devices == {inputs[0].device}, "a CUDA graph cannot hold a tensor of the CPU"
        _graphs[key] = torch.no_grad()(graph.module)
    return lambda tensors: _graphs[key](*tensors)


def replay_kernels(monkeypatch):
    monkeypatch.setattr(Kernel, "_build", _replay)
