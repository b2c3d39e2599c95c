"""The device "standin". Its tensors point into RAM, and each operation runs the CPU's kernel on the same memory.

As on CUDA, devices cannot be mixed, NumPy cannot see its tensors, and it has a random stream and a memory of its own.
`events` tells where the host would have waited. It says nothing of speed, Triton, CUDA graphs or NCCL's transport.
"""

import functools
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from numbers import Number

import torch
from torch.utils import _pytree, backend_registration

from tests.helpers import ROOT

NAME, CPU, aten = "standin", torch.device("cpu"), torch.ops.aten


class Hardware(backend_registration._DummyBackendModule):
    """What `torch.get_device_module` gives."""

    has_float64 = True
    capacity = 2**32

    def __init__(self):
        self.stream, self.storages = torch.Generator(), weakref.WeakSet()

    def manual_seed(self, seed):
        self.stream.manual_seed(seed + 1)  # so that drawing on the wrong device shows

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.stream.get_state()

    def set_rng_state(self, state, device=None):
        self.stream.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def allocated(self):
        return sum(storage.nbytes() for storage in self.storages)

    @contextmanager
    def drawing(self):
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.stream.get_state())
        try:
            yield
        finally:
            self.stream.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


hardware = Hardware()
backend_registration._setup_privateuseone_for_python_backend(NAME, hardware)
DEVICE = torch.device(NAME, 0)
torch.autograd.set_multithreading_enabled(False)

_logs = []


@contextmanager
def events():
    """Counts `(kind, place)`. A "wait" stops the host until the device is idle, and an "upload" does not."""
    _logs.append(log := Counter())
    try:
        yield log
    finally:
        _logs.pop()


def tell(kind):
    if _logs:
        frames = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
        callers = [each.removeprefix(str(ROOT)) for each in frames if "/torch/" not in each and NAME not in each]
        _logs[-1][kind, " < ".join(callers[:4])] += 1


# Memory.

_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_storage_at = torch._C._construct_storage_from_data_pointer


def _require_supported(tensor):
    if tensor.dtype == torch.float64 and not hardware.has_float64:
        raise TypeError("This device has no float64.")


def _back(tensor, by):
    """Give a tensor of the device the memory and the shape of one in RAM."""
    _require_supported(by)
    storage = _storage_at(by.untyped_storage().data_ptr(), DEVICE, by.untyped_storage().nbytes())
    storage.ram = by.untyped_storage()
    hardware.storages.add(storage)
    place = aten.set_.source_Storage_storage_offset.redispatch
    return place(_ON_THE_CPU, tensor, storage, by.storage_offset(), by.shape, by.stride())


def in_ram(tensor):
    """The same memory as a tensor of the CPU."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return _empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    ram = storage.ram if hasattr(storage, "ram") else _storage_at(storage.data_ptr(), CPU, storage.nbytes())
    return _empty(0, dtype=tensor.dtype).set_(ram, tensor.storage_offset(), tensor.shape, tensor.stride())


def _empty_or_pinned(*args, pin_memory=False, **kwargs):
    tensor = _empty(*args, **kwargs)
    if pin_memory:
        tensor.untyped_storage().pinned = True
    return tensor


def _copy(target, source, non_blocking=False):
    source = torch.as_tensor(source, dtype=None if isinstance(source, torch.Tensor) else target.dtype)
    _require_supported(source)
    if target.is_cpu and non_blocking:
        raise RuntimeError("The host could read this copy before it has arrived.")
    if target.numel() and (target.is_cpu or source.is_cpu):
        tell("upload" if non_blocking and hasattr(source.untyped_storage(), "pinned") else "wait")
    in_ram(target).detach().copy_(in_ram(source).detach())
    return target


# Operations.

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_FILLING = ("fill_", "masked_fill_", "index_fill_", "where", *_INDEXING)
_NEED_VALUES = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave")


def _translate(op):
    """The device's kernel for an operator."""
    name, formals = op.overloadpacket.__name__, op._schema.arguments
    waits, draws = name in _NEED_VALUES or "unique" in name, torch.Tag.nondeterministic_seeded in op.tags
    takes_numbers, by_name = torch.Tag.pointwise in op.tags or name in _FILLING, {each.name: each for each in formals}

    tensors = [isinstance(each.type, torch.TensorType) for each in formals]

    def down(value, formal, lent):
        if isinstance(value, torch.Tensor):
            is_index = name in _INDEXING and formal.name == "indices"
            if is_index and (value.is_cpu or value.dtype == torch.bool):
                tell("wait")
            if not value.is_cpu:
                lent.append((value, in_ram(value)))
                return lent[-1][1]
            is_number = not value.ndim and takes_numbers and not formal.is_write
            if not is_index and (not is_number or (name in _INDEXING and formal.name == "self")):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {formal.name} of {op} is not.")
        elif isinstance(value, list | tuple):
            return [down(item, formal, lent) for item in value]
        elif isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'.")
        return CPU if isinstance(value, torch.device) else value

    def kernel(*args, **kwargs):
        lent = []
        args = [down(value, formal, lent) for value, formal in zip(args, formals, strict=False)]
        kwargs = {key: down(value, by_name[key], lent) for key, value in kwargs.items()}
        if waits:
            tell("wait")
        with hardware.drawing() if draws else nullcontext(), torch.no_grad():
            # A number in place of a tensor may need another overload.
            numbers = any(
                isinstance(value, Number) and is_tensor for value, is_tensor in zip(args, tensors, strict=False)
            )
            result = (op.overloadpacket if numbers else op)(*args, **kwargs)

        def up(value):
            for own, alias in lent:
                if alias is value:  # an `out` may have been resized
                    return own if own.shape == alias.shape else _back(own, alias)
            return _back(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

        return up(result) if isinstance(result, torch.Tensor) else _pytree.tree_map_only(torch.Tensor, up, result)

    return kernel


def _in_low_precision(op, *args, **kwargs):
    low = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return op(*_pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(low), args), **kwargs)


def _lstm_step(from_input, from_hidden, cell, *biases):
    write, keep, proposal, read = sum(filter(torch.is_tensor, biases), from_input + from_hidden).chunk(4, -1)
    cell = torch.addcmul(cell * keep.sigmoid(), write.sigmoid(), proposal.tanh())
    return cell.tanh() * read.sigmoid(), cell, from_input


def _gru_step(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    pairs = (from_input, input_bias), (from_hidden, hidden_bias)
    given, recalled = ((part if bias is None else part + bias).chunk(3, -1) for part, bias in pairs)
    reset, keep = ((given[i] + recalled[i]).sigmoid() for i in range(2))
    return torch.lerp(torch.addcmul(given[2], reset, recalled[2]).tanh(), hidden, keep), from_input


def _register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    views = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to")
    undivided = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space == "aten" and (has_kernel(full_name, "CPU") or name in undivided):
            op = getattr(getattr(aten, name), overload or "default")
            if name in views:
                _aten.impl(op, functools.partial(op.redispatch, _ON_THE_CPU), "PrivateUse1")
            elif not has_kernel(full_name, "CompositeImplicitAutograd"):
                _aten.impl(op, _translate(op), "PrivateUse1")
    _aten.impl("copy_", _copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # torch asks devices for these, and the CPU has none
        _aten.impl("_thnn_fused_lstm_cell", _lstm_step, key)
        _aten.impl("_thnn_fused_gru_cell", _gru_step, key)
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.linear.default, aten.conv2d.default, aten.matmul.default, aten.mm.default, aten.bmm.default):
        _aten.impl(op, functools.partial(_in_low_precision, op), "AutocastPrivateUse1")


_aten, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register()

# What torch would ask of a native allocator, which a device written in Python lacks.

_empty, torch.empty = torch.empty, _empty_or_pinned
torch.accelerator.get_memory_info = lambda device: (hardware.capacity - hardware.allocated(), hardware.capacity)
torch.accelerator.memory_allocated = torch.accelerator.memory_reserved = lambda device: hardware.allocated()
_clone_storage, _convert = torch.UntypedStorage.clone, torch.nn.Module._apply


def _cloned(storage):
    if storage.device != DEVICE:
        return _clone_storage(storage)
    return _empty(0, dtype=torch.uint8).set_(storage.ram).to(DEVICE).untyped_storage()


def _converted(module, *args, **kwargs):
    """A module keeps its Parameter objects when it moves between the CPU and CUDA, and optimisers count on that."""
    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return _convert(module, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)


torch.UntypedStorage.clone, torch.nn.Module._apply = _cloned, _converted
