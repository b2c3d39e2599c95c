"""Records a function of tensors as a graph, and turns the graph into native code or a CUDA graph."""

import itertools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor
import torch._inductor.config
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from rl_lightning.core.compiling import onednn, shims
from rl_lightning.core.compiling.fingerprints import Function
from rl_lightning.core.compiling.products import Products, decompositions
from rl_lightning.errors import quietly

_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # the eager random stream, so that both modes draw the same noise
    "size_asserts": False,  # the caller compiles one program for each set of shapes
    "compile_threads": 1,  # no pool of worker processes that would outlive compiling
}
_CPU_OPTIONS = {
    "cpp_wrapper": True,
    "cpp.use_decompose_tanh": True,  # through exp, it takes a third of the time, and is off by 1e-7
    "pattern_matcher": False,  # it would join each product to its bias again
}


def missing_compiler(device: torch.device) -> bool:
    """Whether the CPU backend would find no C++ compiler."""
    cxx = torch._inductor.config.cpp.cxx
    return device.type == "cpu" and not any(map(shutil.which, filter(None, [cxx] if isinstance(cxx, str) else cxx)))


def _transpose_once(graph: torch.fx.Graph) -> None:
    """Let the steps of a rollout share the transposed copy of each weight, which `onednn.brgemm` needs."""
    from torch._inductor.inductor_prims import force_stride_order

    aten, copies = torch.ops.aten, dict[torch.fx.Node, torch.fx.Node]()
    if any(isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable for node in graph.nodes):
        return
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        (view,) = node.all_input_nodes
        if view.target is aten.t.default and all(user.target is onednn.BRGEMM for user in node.users):
            if (weight := view.all_input_nodes[0]) not in copies:
                with graph.inserting_after(node):  # Inductor would repeat a plain copy for each of its users
                    copies[weight] = graph.call_function(force_stride_order, (view, node.meta["val"].stride()))
            node.replace_all_uses_with(copies[weight])


def _draws(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    return [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]


def _draw_first(graph: torch.fx.Graph) -> None:
    """The Inductor of torch 2.11 reorders random draws around what it fuses. At the start they stay in order."""
    draws, first = _draws(graph), next(node for node in graph.nodes if node.op != "placeholder")
    if not any(node.all_input_nodes for node in draws):
        for node in draws:
            if node is first:
                first = first.next
            else:
                first.prepend(node)


def _draw_once(graph: torch.fx.Graph) -> None:
    """Let the steps of a rollout share one call of `rand`, which on the CPU gives the same numbers as several."""
    aten, draws = torch.ops.aten, _draws(graph)
    alike = all(node.target is aten.rand.default and node.kwargs == draws[0].kwargs for node in draws)
    if len(draws) < 2 or not alike or not draws[0].meta["val"].is_cpu:
        return
    sizes = [node.meta["val"].numel() for node in draws]
    with graph.inserting_before(draws[0]):
        whole = graph.call_function(aten.rand.default, ([sum(sizes)],), draws[0].kwargs)
        for node, size, end in zip(draws, sizes, itertools.accumulate(sizes), strict=True):
            part = graph.call_function(aten.slice.Tensor, (whole, 0, end - size, end))
            node.replace_all_uses_with(graph.call_function(aten.view.default, (part, node.args[0])))
    for node in draws:
        graph.erase_node(node)


def _joins_scattered(graph: torch.fx.Graph) -> bool:
    """Whether a tensor that is filled by index goes into a `cat`.

    Inductor fills it inside the joined tensor, and may then reuse that memory while the part is still needed.
    """

    def scattered(node: torch.fx.Node) -> bool:
        if getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default:
            return scattered(node.all_input_nodes[0])
        return any(re.search(r"scatter|index_(put|add|copy|fill)", str(each.target)) for each in (node, *node.users))

    joins = (node for node in graph.nodes if node.target in (torch.ops.aten.cat.default, torch.ops.aten.stack.default))
    return any(scattered(part) for join in joins for part in join.all_input_nodes)


class Graph:
    """The operations that `function(inputs)` runs, backward pass included. Recording them changes no tensor."""

    def __init__(self, function: Function, inputs: list[Tensor], products: Products = "blas") -> None:

        def traced(*tensors: Tensor) -> list[Tensor]:
            return [each if products == "format 1" else shims.copied(each) for each in function(list(tensors))]

        with quietly():
            self.module = make_fx(traced, decompositions(products), "fake", _allow_non_fake_inputs=True)(*inputs)
        graph = self.module.graph
        _transpose_once(graph)
        if products != "format 1":
            _draw_once(graph)
        graph.eliminate_dead_code()
        if any(node.target is torch.ops.aten._local_scalar_dense.default for node in graph.nodes):
            raise ValueError("it reads the value of a tensor in Python")
        self._options = _OPTIONS | ({"allow_buffer_reuse": False} if _joins_scattered(graph) else {})
        if products != "format 1":
            self._options["reorder_for_peak_memory"] = False  # it would change the order of random draws
        self.used = [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node.users]
        self.module.recompile()

    def build_library(self, inputs: list[Tensor], folder: Path) -> Path:
        """Native code for the CPU, as a shared library in the folder."""
        options = self._options | _CPU_OPTIONS | {"aot_inductor.output_path": str(folder)}
        if hasattr(torch._inductor.config.aot_inductor, "enable_line_tables"):  # torch 2.11 has not
            options["aot_inductor.enable_line_tables"] = False  # which only a debugger reads
        options["aot_inductor.custom_ops_to_c_shims"] = shims.for_graph(self.module.graph)
        with quietly(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return Path(str(torch._inductor.aot_compile(self.module, tuple(inputs), options=options)))

    def build(self, inputs: list[Tensor], cuda_graph: bool) -> Function:
        """Native code for this process. It takes all the inputs, contiguous and of the recorded shapes."""
        used, device = self.used, inputs[0].device
        for node in self.module.graph.find_nodes(op="placeholder"):
            if not node.users:
                self.module.graph.erase_node(node)
        if device.type != "cpu":
            _draw_first(self.module.graph)
        self.module.recompile()
        options = self._options | (_CPU_OPTIONS if device.type == "cpu" else {"reorder_for_locality": False})
        with quietly(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            native = torch._inductor.compile(self.module, [inputs[i] for i in used], options=options)
        if cuda_graph:
            native = _capture(native, [inputs[i] for i in used])
        return lambda tensors: native(*[tensors[i] for i in used])


def _capture(native: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Callable[..., list[Tensor]]:
    """Replay the kernels as one CUDA graph. An input that is not the captured tensor is copied into it first."""
    device = inputs[0].device
    before, random = [tensor.clone() for tensor in inputs], torch.get_device_module(device).get_rng_state(device)
    usual, stream, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(usual)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        try:
            with torch.cuda.stream(stream):
                native(*inputs)  # libraries allocate their workspaces on first use, which capture forbids
                try:
                    with torch.cuda.graph(graph, stream=stream):
                        outputs = native(*inputs)
                except RuntimeError:
                    # The random generator now refuses every draw, until some capture has ended well.
                    with quietly(), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
                        pass
                    raise
        finally:  # that first call was a real update
            usual.wait_stream(stream)
            torch._foreach_copy_(inputs, before)
            torch.get_device_module(device).set_rng_state(random, device)

    def replay(*tensors: Tensor) -> list[Tensor]:
        for captured, tensor in zip(inputs, tensors, strict=True):
            if captured is not tensor:
                captured.copy_(tensor)
        graph.replay()
        return [output.clone() for output in outputs]

    return replay
