"""This module compiles and launches GPU kernels.

A kernel is bound like a formula: the plain functions that it calls are compiled with it, and the numbers that it names
become constants. Their arguments may be annotated with int, float, tl.constexpr and the names in _ANNOTATIONS.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvs.kernels.device_values import on_device
from nvs.kernels.formulas.binding import Binder
from nvs.kernels.gpu.runtime.cache import CheckedCache

Pointer = Any  # to a tensor's elements, or a block of such pointers
# Here Triton is not told whether the pointer lies on a multiple of 16 bytes. So it gives neighbouring elements
# to neighbouring threads, instead of four to each, and a slice of a tensor needs no variant of its own.
Unaligned = Annotated[Pointer, "unaligned"]
# The caller gives a float or a tuple of floats, and the kernel gets a pointer to them; see nvs.kernels.device_values.
Floats = Annotated[Pointer, "floats"]

# Triton looks up the names in annotations, and accepts only its own things there.
_ANNOTATIONS = dict.fromkeys(
    ("Any", "Axes", "Floats", "Lanes", "Pointer", "Quaternion", "Unaligned", "Vector"), tl.tensor
)


def _jit(function: FunctionType) -> Any:
    # Left alone, Triton compiles again whenever an integer becomes 1 or a multiple of 16.
    integers = [name for name, kind in function.__annotations__.items() if kind is int]
    unaligned = [name for name, kind in function.__annotations__.items() if kind in (Unaligned, Floats)]
    return triton.jit(function, do_not_specialize=integers, do_not_specialize_on_alignment=unaligned)


def _constant(value: Any) -> Any:
    """The compiler accepts no other global, but the interpreter mistakes constexpr * tensor for a constant."""
    return value if triton.knobs.runtime.interpret else tl.constexpr(value)


_bind = Binder(_jit, SimpleNamespace(**vars(tl), absolute=tl.abs), _constant, {"tl": tl, **_ANNOTATIONS})


@contextmanager
def _compiler_settings() -> Iterator[None]:
    """Triton has only process-wide settings for these, so they hold just while it compiles a kernel of nvs.

    DISABLE_MMA_V3 keeps Hopper to the mma.sync instructions of earlier cards. With its own wgmma, ptxas 12.8 builds
    matrix descriptors from registers that were never written, in the MLPs that have a width of 48.
    """
    theirs = os.environ.get("DISABLE_MMA_V3")
    os.environ["DISABLE_MMA_V3"] = "1"
    try:
        with triton.knobs.cache.scope():
            triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCache
            yield
    finally:
        if theirs is None:
            del os.environ["DISABLE_MMA_V3"]
        else:
            os.environ["DISABLE_MMA_V3"] = theirs


def _compile_under_settings(function: Any) -> None:
    """Wrap the method that Triton calls for each new variant of a kernel, so that other launches pay nothing."""
    compile_variant = function._do_compile

    def compile_and_load(*arguments: Any) -> Any:
        with _compiler_settings():
            variant, only_compile = compile_variant(*arguments), arguments[-1]
            if variant is not None and not only_compile:
                variant._init_handles()  # some versions build a launcher here, through the cache
        return variant

    function._do_compile = compile_and_load
    with _compiler_settings():
        triton.runtime.driver.active.get_current_target()  # on first use the driver builds a module through the cache


class Kernel:
    """Call it with the function's arguments, of which the first is a tensor, and then `programs=` their number."""

    def __init__(self, function: Callable[..., None], warps: int) -> None:
        self._function = function
        self._warps = warps
        self._kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    @cached_property
    def compiled(self) -> Any:
        """The function is bound on first use, when all that it calls has been defined."""
        function = _bind(self._function)
        if not triton.knobs.runtime.interpret:
            _compile_under_settings(function)
        return function

    def convert(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Return the arguments as Triton takes them."""
        return [
            on_device(value, arguments[0].device) if kind is Floats else _CONVERSIONS[kind](value)
            for kind, value in zip(self._kinds, arguments, strict=True)
        ]

    def __call__(self, *arguments: Any, programs: int) -> None:
        if programs:
            values = self.convert(arguments)
            with torch.cuda.device_of(values[0]):  # Triton launches on the current device, wherever the memory is
                # Fusing multiplications and additions is the default only up to Triton 3.9.
                self.compiled[programs,](*values, num_warps=self._warps, enable_fp_fusion=True)


def kernel(*, warps: int) -> Callable[[Callable[..., None]], Kernel]:
    """Decorate a function of pointers, ints, floats, and settings annotated tl.constexpr, which make variants."""
    return partial(Kernel, warps=warps)


def _memory(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise ValueError("kernels take contiguous tensors")
    return tensor


def _setting(value: Any) -> bool | tuple[int, ...]:
    return tuple(map(int, value)) if isinstance(value, tuple | list) else bool(value)


# Triton rejects numpy's scalars, and its interpreter would take a whole number given for a float as an integer.
_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    Pointer: _memory, Unaligned: _memory, int: int, float: float, tl.constexpr: _setting,
}  # fmt: skip


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
