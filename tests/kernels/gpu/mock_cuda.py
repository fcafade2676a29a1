"""A mock of CUDA: tensors in the host's memory that say they are on cuda:0, and that must follow CUDA's rules.

Inside `mock_cuda()`, `--device cuda` takes every branch that it would take on a card. A tensor that is left on the
wrong device raises an error. Each launch, and each place where the host would wait for the card, is logged.

A kernel's entry point runs twice. The GPU's host code runs first, with its launches logged and not run, and with
zeros for whatever it reads back. The CPU's kernel then gives the results. In the interpreter's worker, the GPU's
kernels can run instead. Only then can a step with kernels be captured as a graph.
"""

import sys
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import nvs
from nvs.kernels import backends, devices
from nvs.kernels.ops import mlp
from nvs.kernels.selftest import field_step

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")

_PACKAGE = Path(nvs.__file__).parent
_FACTORIES = "arange as_tensor empty eye full linspace ones rand randint randn randperm tensor zeros"
_LIKE = "empty_like full_like ones_like zeros_like"
_NO_LAUNCH = {"_local_scalar_dense", "_unsafe_view", "detach", "lift_fresh", "scalar_tensor"}  # nor views, nor `empty`
_WAITING = {"_local_scalar_dense", "_unique2", "bincount", "equal", "is_nonzero", "masked_select", "nonzero"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_Base, _Generator = torch._C.TensorBase, torch.Generator


class WrongDeviceError(Exception):
    pass


@dataclass
class Log:
    """What the thread that entered the mock has asked of the GPU."""

    launches: list[str] = field(default_factory=list)  # Triton kernels start with an underscore, and torch's with aten.
    waits: list[str] = field(default_factory=list)  # file:line

    def clear(self):
        self.launches.clear()
        self.waits.clear()


class _ThreadState(threading.local):
    log = None
    suspended = False  # Tensors are plain CPU tensors again.
    tape = None  # the work of the graph that is being captured
    making_on_gpu = False  # where the results of an operation without tensor arguments go


_state = _ThreadState()


@contextmanager
def _setting(**values):
    before = {name: getattr(_state, name) for name in values}
    vars(_state).update(values)
    try:
        yield
    finally:
        vars(_state).update(before)


@contextmanager
def suspended():
    with _setting(suspended=True), _disable_current_modes():
        yield


def _on_gpu(tensor):
    return not _state.suspended and getattr(tensor.untyped_storage(), "on_gpu", False)


def _placed(tensor, on_gpu=True):
    tensor.untyped_storage().on_gpu = on_gpu
    return tensor


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _log_launch(name):
    if _state.log is not None and _state.tape is None:
        _state.log.launches.append(name)


def _log_wait():
    if _state.tape is not None:
        raise RuntimeError("the host cannot wait for a stream that is being captured")
    frame = sys._getframe()
    while frame.f_back and not Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
        frame = frame.f_back
    if _state.log is not None:
        _state.log.waits.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")


def _log_transfer(on_host, non_blocking):
    """Only a copy to or from pinned memory can run behind the host's back."""
    _log_launch("aten.copy_")
    if not (non_blocking and getattr(on_host.untyped_storage(), "pinned", False)):
        _log_wait()


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _to(tensor, *arguments, **options):
    copy = options.pop("copy", False)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], Tensor):
        device = arguments[0].device
    if device is None or _is_cuda(device) == _on_gpu(tensor):
        return _Base.to(tensor, dtype or tensor.dtype, copy=copy)
    _log_transfer(tensor, non_blocking)
    with suspended():
        return _placed(_Base.to(tensor, dtype or tensor.dtype, copy=True), _is_cuda(device))


def _numpy(tensor, **options):
    if _on_gpu(tensor):
        raise WrongDeviceError("a CUDA tensor cannot become a NumPy array")
    with suspended():
        return _Base.numpy(tensor, **options)


def _tolist(tensor):
    if _on_gpu(tensor):
        _log_wait()
    with suspended():
        return _Base.tolist(tensor)


def _new_tensor(tensor, values, **options):
    return torch.tensor(values, **{"dtype": tensor.dtype, "device": tensor.device} | options)


class _DeviceGenerator(_Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = _is_cuda(device)
        return generator

    def __init__(self, device="cpu"):
        pass


def _factory(make):
    def make_on_device(*arguments, device=None, pin_memory=False, **options):
        if device is None and not pin_memory:
            return make(*arguments, **options)
        on_gpu, generator = _is_cuda(device), options.get("generator")
        if generator is not None and getattr(generator, "on_gpu", False) != on_gpu:
            raise WrongDeviceError(f"{make.__name__} has a generator of another device")
        if make.__name__ in ("tensor", "as_tensor") and on_gpu:
            requires_grad = options.pop("requires_grad", False)
            made = make(*arguments, device="cpu", **options).to(device)
            return made.requires_grad_() if requires_grad else made
        with _setting(making_on_gpu=on_gpu):
            made = _placed(make(*arguments, device="cpu", **options), on_gpu)
        return _pinned(made) if pin_memory else made

    return make_on_device


def _differentiating(run):
    """Autograd makes its own tensors on the device of the gradient."""

    def run_on_device(outputs, *arguments, **options):
        with _setting(making_on_gpu=_on_gpu(_tensors(outputs)[0])):
            return run(outputs, *arguments, **options)

    return run_on_device


class _CudaRules(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket.__name__
        inputs = _tensors((arguments, options))
        if not (any(map(_on_gpu, inputs)) if inputs else _state.making_on_gpu):
            return operation(*arguments, **options)
        on_host = [tensor for tensor in inputs if not _on_gpu(tensor)]
        if name == "copy_" and on_host and (arguments[1].dim() or not _on_gpu(arguments[0])):
            _log_transfer(on_host[0], non_blocking=any(arguments[2:]))
            return operation(*arguments, **options)
        if name in _INDEXING and _on_gpu(arguments[0]):
            if any(not _on_gpu(index) or index.dtype == torch.bool for index in _tensors(arguments[1])):
                _log_wait()
            on_host = [tensor for tensor in _tensors(arguments[2:]) if not _on_gpu(tensor)]
        if any(tensor.dim() for tensor in on_host) or (name.endswith("_") and not _on_gpu(_tensors(arguments)[0])):
            raise WrongDeviceError(f"{operation} mixes devices")
        if name in _WAITING or (name == "repeat_interleave" and options.get("output_size") is None):
            _log_wait()
        if not (operation.is_view or name in _NO_LAUNCH or "empty" in name):
            _log_launch(f"aten.{name}")
            if _state.tape is not None:
                return _captured(operation, arguments, options)
        result = operation(*arguments, **options)
        for tensor in _tensors(result):
            _placed(tensor)
            if "empty" in name:
                tensor.zero_()
        return result


def _captured(operation, arguments, options):
    """Put an operation on the tape. It changes nothing yet, and each replay writes its results to the same memory."""
    if operation._schema.is_mutable:
        _state.tape.append(partial(operation, *arguments, **options))
        return options.get("out", arguments[0])
    result = operation(*arguments, **options)

    def run_again():
        for old, new in zip(_tensors(result), _tensors(operation(*arguments, **options)), strict=True):
            old.data.copy_(new)

    _state.tape.append(run_again)
    for tensor in _tensors(result):
        _placed(tensor)
    return result


class _Graph:
    """As in a real one, the numbers and addresses of every launch are those of the capture."""

    def capture_begin(self, pool, capture_error_mode):
        self._tape = _state.tape = []

    def capture_end(self):
        _state.tape = None

    def pool(self):
        return id(self)

    def replay(self):
        _log_launch("graph")
        with suspended(), torch.no_grad():
            for work in self._tape:
                work()


def _launch(kernel, arguments, programs, interpreted):
    values = kernel.convert(arguments)
    if not all(map(_on_gpu, _tensors(values))):
        raise WrongDeviceError(f"{kernel._function.__name__} was given a CPU tensor")
    _log_launch(kernel._function.__name__)
    if interpreted and programs and _state.tape is not None:
        _state.tape.append(partial(kernel.compiled[programs,], *values))
    elif interpreted and programs:
        with suspended():
            kernel.compiled[programs,](*values)


def _copied_to_gpu(result):
    """The CPU's kernels use their buffers again, so those must not be marked."""
    if isinstance(result, Tensor):
        return _placed(result.clone())
    if is_dataclass(result):
        return replace(result, **{each.name: _copied_to_gpu(getattr(result, each.name)) for each in fields(result)})
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_copied_to_gpu, result))
    return result


class _BothBackends:
    def __init__(self, cpu, gpu):
        self._cpu, self._gpu = cpu, gpu

    def __getattr__(self, name):
        def run(*arguments):
            if _state.tape is not None:
                raise RuntimeError("the mock cannot capture the CPU's kernels")
            getattr(self._gpu, name)(*arguments)
            with suspended():
                return _copied_to_gpu(getattr(self._cpu, name)(*arguments))

        return run


def _run_thread(thread, run=threading.Thread.run):
    with _CudaRules():
        run(thread)


@contextmanager
def mock_cuda(interpreted=False):
    """Yields the `Log`. The self-tests are left out, since they would compare the CPU's kernels with themselves."""
    from nvs.kernels.gpu.runtime.jit import Kernel

    cpu, gpu = backends._load("cpu"), backends._load("gpu")
    loaded = {"cpu": cpu, "gpu": gpu if interpreted else _BothBackends(cpu, gpu)}
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None))
    card = SimpleNamespace(name="a mock GPU", major=8, multi_processor_count=128, total_memory=24 << 30)
    replaced = {
        Tensor: {
            "device": property(lambda tensor: CUDA if _on_gpu(tensor) else CPU),
            "to": _to,
            "cpu": lambda tensor: _to(tensor, CPU),
            "pin_memory": lambda tensor: _pinned(tensor.clone()),
            "numpy": _numpy,
            "tolist": _tolist,
            "new_tensor": _new_tensor,
        }
        | {name: _factory(getattr(Tensor, name)) for name in ("new_empty", "new_full", "new_ones", "new_zeros")},
        torch: {name: _factory(getattr(torch, name)) for name in f"{_FACTORIES} {_LIKE}".split()}
        | {"Generator": _DeviceGenerator},
        torch.autograd: {name: _differentiating(getattr(torch.autograd, name)) for name in ("backward", "grad")},
        torch.cuda: {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_name": lambda *_: card.name,
            "get_device_properties": lambda *_: card,
            "mem_get_info": lambda *_: (20 << 30, card.total_memory),
            "get_per_process_memory_fraction": lambda *_: 1.0,
            "memory_reserved": lambda *_: 0,
            "memory_allocated": lambda *_: 0,
            "empty_cache": lambda: None,
            "synchronize": lambda *_: _log_wait(),
            "current_stream": lambda *_: stream,
            "Stream": lambda *_: stream,
            "stream": nullcontext,
            "CUDAGraph": _Graph,
            "is_current_stream_capturing": lambda: _state.tape is not None,
        },
        threading.Thread: {"run": _run_thread},
        Kernel: {"__call__": lambda kernel, *arguments, programs: _launch(kernel, arguments, programs, interpreted)},
        backends: {"_load": loaded.get},
        devices: {"_fault": lambda *_: None, "_forbid_spilling": lambda _: None},
        mlp: {"network_fault": lambda *_: None},
        field_step: {"fused_step_fault": lambda _: None},
    }
    with ExitStack() as stack:
        # torch caches its list of factories, and a default device would miss the real ones if that held the mock's.
        stack.callback(_device_constructors.cache_clear)
        for owner, members in replaced.items():
            stack.enter_context(mock.patch.multiple(owner, **members))
        with _setting(log=Log()), _CudaRules():
            yield _state.log
