"""Records a function of tensors as a graph, and turns the graph into native code or a CUDA graph."""

import functools
import shutil
from collections.abc import Callable
from types import NotImplementedType

import torch
import torch._inductor
import torch._inductor.config
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from rl_lightning.errors import quietly

_OPTIONS = {
    "fallback_random": True,  # the eager random stream, so that both modes draw the same noise
    "size_asserts": False,  # the caller compiles one program for each set of shapes
    "compile_threads": 1,  # no pool of worker processes that would outlive compiling
}
_CPU_OPTIONS = {
    "cpp_wrapper": True,
    "cpp.use_decompose_tanh": True,  # through exp, it takes a third of the time, and is off by 1e-7
    "pattern_matcher": False,  # it would join each product to its bias again
}


def _product(left: Tensor, right: Tensor) -> Tensor | NotImplementedType:
    """Faster forms of the thin matrix products of first and last layers, at which BLAS is slow."""
    if not left.is_cpu or left.dtype != torch.float32:
        return NotImplemented
    if left.shape[1] <= 2:  # as sums, which fuse with their neighbours
        return functools.reduce(torch.add, (left[:, i, None] * right[i] for i in range(left.shape[1])))
    if right.shape[1] <= 8 < left.shape[0] and left.stride(0) == 1:  # a first layer's gradient
        return torch.mm(right.t(), left.t()).t()
    return NotImplemented


def _product_plus(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor | NotImplementedType:
    if scales or not left.is_cpu or left.dtype != torch.float32:
        return NotImplemented
    product = _product(left, right)  # the bias stays apart, since BLAS would first copy it into every row
    return (torch.mm(left, right) if product is NotImplemented else product) + bias


_DECOMPOSITIONS: dict = {torch.ops.aten.mm.default: _product, torch.ops.aten.addmm.default: _product_plus}


def missing_compiler(device: torch.device) -> bool:
    """Whether the CPU backend would find no C++ compiler."""
    cxx = torch._inductor.config.cpp.cxx
    return device.type == "cpu" and not any(map(shutil.which, filter(None, [cxx] if isinstance(cxx, str) else cxx)))


class Graph:
    """The operations that `function(inputs)` runs, backward pass included. Recording them changes no tensor."""

    def __init__(self, function: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]) -> None:
        with quietly():
            trace = make_fx(
                lambda *args: function(list(args)), _DECOMPOSITIONS, tracing_mode="fake", _allow_non_fake_inputs=True
            )
            self.module = trace(*inputs)
        graph = self.module.graph
        graph.eliminate_dead_code()
        placeholders = graph.find_nodes(op="placeholder")
        if any(node.target is torch.ops.aten._local_scalar_dense.default for node in graph.nodes):
            raise ValueError("it reads the value of a tensor in Python")
        self.used = [i for i, node in enumerate(placeholders) if node.users]
        for node in placeholders:
            if not node.users:
                graph.erase_node(node)
        self.module.recompile()
        constants = [getattr(self.module, str(node.target)) for node in graph.find_nodes(op="get_attr")]
        self.fingerprint = self.module.code, [item.tolist() for item in constants if isinstance(item, Tensor)]

    def build(self, inputs: list[Tensor], cuda_graph: bool) -> Callable[[list[Tensor]], list[Tensor]]:
        """Native code for the graph. It takes all the inputs, contiguous and of the recorded shapes."""
        used, device = self.used, inputs[0].device
        options = _OPTIONS | (_CPU_OPTIONS if device.type == "cpu" else {})
        with quietly(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            native = torch._inductor.compile(self.module, [inputs[i] for i in used], options=options)
        if cuda_graph:
            native = _capture(native, [inputs[i] for i in used])
        return lambda tensors: native(*[tensors[i] for i in used])


def _capture(native: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Callable[..., list[Tensor]]:
    """Replay the kernels as one CUDA graph. An input that is not the captured tensor is copied into it first."""
    before, random = [tensor.clone() for tensor in inputs], torch.cuda.get_rng_state()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        with torch.cuda.stream(stream):
            native(*inputs)  # libraries allocate their workspaces on first use, which capture forbids
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            outputs = native(*inputs)
        torch._foreach_copy_(inputs, before)
    torch.cuda.set_rng_state(random)

    def replay(*tensors: Tensor) -> list[Tensor]:
        for captured, tensor in zip(inputs, tensors, strict=True):
            if captured is not tensor:
                captured.copy_(tensor)
        graph.replay()
        return [output.clone() for output in outputs]

    return replay
