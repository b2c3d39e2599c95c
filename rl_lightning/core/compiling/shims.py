"""Has Inductor put `shims.h` into the libraries that it builds, and call its functions for our operators."""

from pathlib import Path

import torch
from torch import Tensor

from rl_lightning.core.compiling import onednn

torch.library.define("rl_lightning::copied", "(Tensor tensor) -> Tensor", tags=[torch.Tag.needs_exact_strides])
torch.library.impl("rl_lightning::copied", "cpu", torch.clone)
torch.library.register_fake("rl_lightning::copied", torch.empty_like)
_COPIED = torch.ops.rl_lightning.copied.default


def copied(result: Tensor) -> Tensor:
    """A copy that Inductor cannot leave out. A library's results need one, since it writes to its buffers again."""
    return _COPIED(result.detach().contiguous()) if result.is_cpu else result


def for_graph(graph: torch.fx.Graph) -> dict[torch._ops.OpOverload, list[str]]:
    """Inductor's `custom_ops_to_c_shims`. It writes `extern` before each text."""
    has_loops = any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in graph.nodes)
    macros = [f"#define KEEPS_TENSORS {int(not has_loops)}"]
    if graph.find_nodes(op="call_function", target=onednn.BRGEMM):
        macros.append(f'#define BRGEMM_SYMBOL "{onednn.BRGEMM_SYMBOL}"')
    source = "\n".join(['"C++" {', *macros, Path(__file__).with_suffix(".h").read_text(), "}"])
    return {_COPIED: [source], onednn.BRGEMM: []}
