"""A device that behaves as a GPU does, and computes on the CPU. `install()` changes torch for the whole process.

Its tensors are ordinary ones on torch's spare backend, over the memory of CPU tensors. Mixing devices raises, every
wait for the device is noted with its line, and the module offers the parts of `torch.cuda` that the product uses.
"""

import contextlib
import functools
import traceback
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from orchestration import devices

NAME = "standin"
aten = torch.ops.aten
waits = []  # "file:line" of each
_libraries, _storages, _pinned = [], weakref.WeakValueDictionary(), weakref.WeakSet()
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_CPU_INDICES = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")


class Generator:
    def __init__(self, own):
        self.own = own

    def __getattr__(self, name):
        return getattr(self.own, name)

    def set_state(self, state):
        self.own.set_state(state)
        return self

    def clone_state(self):
        return Generator(self.own.clone_state())

    def graphsafe_get_state(self):
        return Generator(self.own)

    def graphsafe_set_state(self, other):
        self.own = other.own


class Stream:
    """Also an event. All work is done at once, so there is nothing to order."""

    def __init__(self, device=None):
        self.wait_event = self.synchronize = lambda event=None: None
        self.record_event = Stream


class CUDAGraph:
    """Repeats the kernels of the capture, on the same memory."""

    capturing = None

    def __init__(self, num_rng_states=8):
        self.most_generators = num_rng_states

    def capture_begin(self, capture_error_mode):
        CUDAGraph.capturing = self.kernels = []
        CUDAGraph.generators = set()

    def capture_end(self):
        CUDAGraph.capturing = None
        if len(CUDAGraph.generators) > self.most_generators:
            raise RuntimeError("CUDA graph RNG state limit exceeded.")

    def replay(self):
        for kernel, results in self.kernels:
            with torch.no_grad():
                for old, new in zip(tree_leaves(results), tree_leaves(kernel()), strict=True):
                    if torch.is_tensor(old) and old is not new:
                        old.copy_(new)


class Module(_DummyBackendModule):
    Stream, CUDAGraph, current_stream = Stream, CUDAGraph, Stream
    default_generators = (Generator(torch.Generator()),)
    sync_debug_mode, fraction = 0, 1.0

    def __init__(self):
        self.init = self.empty_cache = self.synchronize = lambda device=None: None
        self.stream = self.device = contextlib.nullcontext
        self.memory_allocated = self.memory_reserved = lambda device: sum(map(len, _storages.values()))
        self.mem_get_info = lambda device: (2**34 - self.memory_reserved(device), 2**34)
        self.manual_seed_all = lambda seed: self.default_generators[0].manual_seed(seed + 1)
        self.get_sync_debug_mode = lambda: self.sync_debug_mode
        self.set_sync_debug_mode = lambda mode: setattr(self, "sync_debug_mode", mode)
        self.get_per_process_memory_fraction = lambda device: self.fraction
        self.set_per_process_memory_fraction = lambda share, device: setattr(self, "fraction", share)
        self.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]


module = Module()


def _wait():
    if module.sync_debug_mode or CUDAGraph.capturing is not None:
        raise RuntimeError("called a synchronizing operation")
    frames = [frame for frame in traceback.extract_stack(limit=25) if frame.filename != __file__]
    frame = next((own for own in reversed(frames) if "site-packages" not in own.filename), frames[-1])
    waits.append(f"{frame.filename}:{frame.lineno}")


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(host, tensor=None):
    memory = host.untyped_storage()
    storage = _storages.get(memory._cdata)
    if storage is None or (storage.data_ptr(), len(storage)) != (memory.data_ptr(), len(memory)):
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), len(memory))
        storage.host, _storages[memory._cdata] = memory, storage
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    place = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, *place)


def _check(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    if op is aten.copy_.default:
        is_in_background = (args[2:] or [False])[0] and args[1].untyped_storage() in _pinned
        return _wait() if args[0].is_cpu != args[1].is_cpu and not is_in_background else None
    strays = [tensor for tensor in tensors if tensor.is_cpu and tensor.dim()]
    is_indexing = op._schema.name in _TAKE_CPU_INDICES and not args[0].is_cpu
    if strays and not is_indexing:
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}, but found {NAME} and cpu")
    if is_indexing:
        return _wait() if strays or any(one is not None and one.dtype == torch.bool for one in args[1]) else None
    is_sized = kwargs.get("output_size") is not None
    return (
        _wait()
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags} and not is_sized
        else None
    )


def _kernel(op, *args, **kwargs):
    _check(op, args, kwargs)
    given = {}

    def on_host(tensor):
        host = _on_host(tensor)
        given[id(host)] = tensor, host
        return host

    args, kwargs = tree_map_only(
        torch.Tensor, on_host, (args, kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    )
    declared = zip(op._schema.arguments, args, strict=False)
    takes_numbers = any(str(argument.type) == "Tensor" and not torch.is_tensor(value) for argument, value in declared)
    function = op.overloadpacket if takes_numbers else op
    generator = module.default_generators[0].own if torch.Tag.nondeterministic_seeded in op.tags else None

    def compute():
        if generator is None:
            return function(*args, **kwargs)
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.set_rng_state(generator.get_state())
            results = function(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
        return results

    def on_device(host):
        tensor = given.get(id(host), [None])[0]
        return tensor if tensor is not None and tensor.is_cpu else _on_device(host, tensor)

    with torch._C._AutoDispatchBelowADInplaceOrView():
        results = compute()
        if CUDAGraph.capturing is not None and "empty" not in op._schema.name:
            CUDAGraph.capturing.append((compute, results))
            CUDAGraph.generators |= {generator} - {None}
        return tree_map_only(torch.Tensor, on_device, results)


def _gru_cell(from_input, from_state, state, input_bias, state_bias):
    """This and the LSTM's are CUDA kernels, which torch calls on any device but the CPU."""
    new, old = (from_input + input_bias).chunk(3, -1), (from_state + state_bias).chunk(3, -1)
    return (new[2] + (new[0] + old[0]).sigmoid() * old[2]).tanh().lerp(state, (new[1] + old[1]).sigmoid()), state


def _lstm_cell(from_input, from_state, cell, input_bias, state_bias):
    take, keep, new, show = (from_input + from_state + input_bias + state_bias).chunk(4, -1)
    cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, new


def _to_copy(tensor, non_blocking=False, **options):
    """A copy to the CPU would ask for pinned memory, which torch can't give here."""
    return torch.empty_like(tensor, **options).copy_(tensor, non_blocking)


def _pin(tensor):
    _pinned.add(
        (
            pinned := torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        ).untyped_storage()
    )
    return pinned


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(NAME, module)
    _libraries.extend([kernels := torch.library.Library("aten", "IMPL"), others := torch.library.Library("_", "IMPL")])
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    whole = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
    for name in (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")):
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if (has("CPU") and not has("CompositeImplicitAutograd")) or name in whole:
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            is_view = op.is_view or packet in ("set_", "is_set_to")
            kernel = functools.partial(op.redispatch, _CPU_KEY) if is_view else functools.partial(_kernel, op)
            kernels.impl(op, kernel, "PrivateUse1")
    kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    torch.Tensor.pin_memory, torch.Tensor.record_stream = _pin, lambda tensor, stream: None
    kernels.impl("_to_copy", _to_copy, "PrivateUse1")
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda own: (
        clone(own) if own.device.type == "cpu" else _on_device(torch.ByteTensor(clone(own.host))).untyped_storage()
    )
    lazy_clone = torch._lazy_clone  # our storages do not own their memory, and so cannot share it
    torch._lazy_clone = lambda tensor: lazy_clone(tensor) if tensor.is_cpu else tensor.clone()
    torch.autograd.set_multithreading_enabled(False)
    devices.GPU_TYPE = NAME
