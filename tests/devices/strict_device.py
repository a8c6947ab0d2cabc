"""A second device, "strict", that computes on the CPU and is as unforgiving as a GPU. Importing this registers it.

Mixing devices raises, `.to` copies, `.numpy()` is refused, backward runs on another thread, and it has a generator
of its own. Its collectives, in the backend "strict", refuse CPU tensors as NCCL does. It has one index, so
`nn.DataParallel` takes `device_ids=[0, 0]`.
"""

import atexit
import contextlib
import ctypes
import threading
import time
import warnings

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "strict"
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# In DLPack's header, the device type follows the data pointer. Its "extension device" is PrivateUse1.
_DEVICE_TYPE_AT, _EXTENSION_DEVICE = 8, 12
_header_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# As on a GPU, these take their indices or lengths from the CPU too.
_TAKE_CPU_TENSORS = ("aten::index", "aten::index_put_", "aten::_index_put_impl_", "aten::copy_", "aten::_copy_from")
_generator = torch.Generator()
_drawing = threading.RLock()
_recurrent = threading.local()


class _Module(_DummyBackendModule):
    default_generators = (_generator,)
    # As with cuDNN, a recurrent layer's dropout draws one seed after each seeding, and then has a state of its own.
    recurrent_generator = None

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed + 1)
        self.recurrent_generator = None

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)
        self.recurrent_generator = None

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return contextlib.nullcontext()


_module = _Module()
_setup_privateuseone_for_python_backend(NAME, _module)
DEVICE = torch.device(NAME, 0)
# The backward thread needs the GIL to free its last tensors, and aborts the process if Python has ended by then.
atexit.register(time.sleep, 0.1)


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _on_host(value):
    """The same memory, as a CPU tensor."""
    if isinstance(value, torch.device):
        return _CPU
    if not _is_ours(value):
        return value
    own = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), _CPU, own.nbytes())
    alias = aten.empty.memory_format([0], dtype=value.dtype, device=_CPU)
    return alias.set_(storage, value.storage_offset(), value.shape, value.stride())


def _on_device(value):
    """Takes over a CPU tensor's memory."""
    if not isinstance(value, Tensor):
        return value
    capsule = torch._C._to_dlpack(value.detach())
    ctypes.c_int.from_address(_header_of(capsule, b"dltensor") + _DEVICE_TYPE_AT).value = _EXTENSION_DEVICE
    moved = torch._C._from_dlpack(capsule)
    return _point(moved, moved, value)


def _point(tensor, memory, layout):
    arguments = memory.untyped_storage(), 0, layout.shape, layout.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, *arguments)


@contextlib.contextmanager
def _drawing_from(generator):
    with _drawing:
        saved = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(saved)


def _refuse_mixing(operator, values):
    for value in values:
        if isinstance(value, Tensor) and value.is_cpu and value.dim():
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {DEVICE} and cpu")
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")


def _as_declared(value, argument):
    """A number that was wrapped in a tensor reaches Python as a number again."""
    is_wrapped = isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(type(value))
    return aten.scalar_tensor.default(value, dtype=dtype) if is_wrapped else value


def _compute(operator, *args, **kwargs):
    given = tree_leaves((args, kwargs))
    if operator._schema.name not in _TAKE_CPU_TENSORS:
        _refuse_mixing(operator, given)
    elif "index" in operator._schema.name and args[0].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    # An empty `out` may be resized, which borrowed memory cannot be.
    aliases = {
        id(value): _on_host(value) if value.numel() else _on_host(value).clone() for value in given if _is_ours(value)
    }
    args, kwargs = tree_map(lambda value: aliases[id(value)] if _is_ours(value) else _on_host(value), (args, kwargs))
    if not torch._C._should_allow_numbers_as_tensors(operator._schema.name.removeprefix("aten::")):
        args = list(map(_as_declared, args, operator._schema.arguments))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _drawing_from(getattr(_recurrent, "generator", _generator)) if is_random else contextlib.nullcontext():
        result = operator(*args, **kwargs)
    originals = {id(aliases.get(id(value), value)): value for value in given if isinstance(value, Tensor)}
    for value in filter(_is_ours, given):
        if (alias := aliases[id(value)]).shape != value.shape:
            _point(value, _on_device(grown := alias.clone()), grown)
    return tree_map(lambda value: originals[id(value)] if id(value) in originals else _on_device(value), result)


def _kernel(work):
    """A kernel is native code, which neither a function mode nor a dispatch mode looks into."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return work(*args, **kwargs)

    return run


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    grown = _on_host(tensor).clone().resize_(size, memory_format=memory_format)
    return _point(tensor, _on_device(grown), grown)


def _empty(operator):
    def make(*args, **kwargs):
        return _on_device(operator(*args, **{**kwargs, "device": _CPU, "pin_memory": False}))

    return make


def _lstm(*args):
    rate, training = args[5:7]
    if rate and training and _module.recurrent_generator is None:
        seed = aten.random_.default(aten.empty.memory_format([], dtype=torch.int64), generator=_generator)
        _module.recurrent_generator = torch.Generator().manual_seed(int(seed))
    _recurrent.generator = _module.recurrent_generator
    try:
        return aten.lstm.input.decompose(*args)
    finally:
        del _recurrent.generator


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_kernel(_compute), "PrivateUse1")
for _view in (
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.set_.source_Storage_storage_offset, aten.set_.source_Storage, aten.set_.source_Tensor),
):
    _kernels.impl(_view, _kernel(lambda *args, view=_view: view.redispatch(_CPU_KERNEL, *args)), "PrivateUse1")
for _operator in (aten.convolution.default, aten.convolution_backward.default):
    _kernels.impl(_operator, _kernel(lambda *args, operator=_operator: _compute(operator, *args)), "PrivateUse1")
for _operator in (aten.empty.memory_format, aten.empty_strided.default):
    _kernels.impl(_operator, _kernel(_empty(_operator)), "PrivateUse1")
_kernels.impl("_copy_from", _kernel(_copy), "PrivateUse1")
_kernels.impl("resize_", _kernel(_resize), "PrivateUse1")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _kernels.impl("lstm.input", _lstm, "AutogradPrivateUse1")
    _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


# What `nn.DataParallel` needs of a backend. Its replicas and threads are PyTorch's own.
def _scatter(tensor, devices, sizes, dim, streams):
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [part.to(DEVICE, copy=True) for part in parts]


torch._C._scatter = _scatter
torch._C._gather = lambda tensors, dim, destination: torch.cat(tensors, dim)
torch._C._broadcast_coalesced = lambda tensors, devices, size: [
    [tensor.clone() if place else tensor for tensor in tensors] for place in range(len(devices))
]
torch.nn.parallel.comm.reduce_add_coalesced = lambda parts, destination: tuple(map(sum, zip(*parts, strict=True)))


class _Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def _run(self, name, *tensors, options):
        if not all(map(_is_ours, tree_leaves(tensors))):
            raise RuntimeError("No backend type associated with device type cpu")
        getattr(self._gloo, name)(*_kernel(tree_map)(_on_host, tensors), *options).wait()
        done = torch.futures.Future()
        done.set_result(tensors[0] if tensors else [])
        return torch._C._distributed_c10d._create_work_from_future(done)

    def allreduce(self, tensors, *options):
        return self._run("allreduce", tensors, options=options)

    def broadcast(self, tensors, *options):
        return self._run("broadcast", tensors, options=options)

    def allgather(self, outputs, tensors, *options):
        return self._run("allgather", outputs, tensors, options=options)

    def barrier(self, opts=None):
        return self._run("barrier", options=())


dist.Backend.register_backend(NAME, _Group, devices=[NAME])
