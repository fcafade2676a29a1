"""Running the GPU kernels on the CPU, in Triton's interpreter. This changes Triton, so it needs its own process."""

import os
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from nvs.kernels import backends


def start():
    """Call this before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.runtime import interpreter

    torch.set_num_threads(1)
    np.seterr(all="ignore")
    builder, binary_op = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(self, left, right, operation):
        """The interpreter labels a comparison with the type of its operands, and then broadcasts it as that."""
        result = binary_op(self, left, right, operation)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    builder.binary_op = typed_binary_op
    options = interpreter.interpreter_builder.options  # this one is slow, and reports nothing outside debug mode
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=False)
    # On a GPU these drop a NaN.
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    _repair_bfloat16(interpreter, tl)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    # The interpreter patches all of Triton again at every call of a function, which is slow. Once will do.
    for module in (tl, tl.core):
        interpreter._patch_lang(SimpleNamespace(__globals__={"tl": module}))
    interpreter.InterpretedFunction.__call__ = lambda self, *arguments, **options: self.rewrite()(*arguments, **options)


def _repair_bfloat16(interpreter, tl):
    """The interpreter holds it as 16-bit integers, multiplies those, and truncates where a card rounds."""
    builder, create_dot = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_dot

    def narrowed(self, values, kind):
        assert kind.scalar == tl.bfloat16
        bits = torch.from_numpy(values.data.copy()).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    def widened(values):
        if values.dtype.scalar != tl.bfloat16:
            return values
        return interpreter.TensorHandle((values.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    builder.create_fp_trunc = narrowed
    builder.create_fp_ext = lambda self, values, kind: self.cast_impl(widened(values), kind)
    builder.create_dot = lambda self, left, right, *rest: create_dot(self, widened(left), widened(right), *rest)


@contextmanager
def gpu_kernels():
    """Inside, CPU tensors go to the GPU's kernels, and memory that was never written holds NaN or a huge integer."""
    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(backends, "backend_name", lambda _: "gpu"):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def interpreted(function, *arguments, **options):
    with gpu_kernels():
        return function(*arguments, **options)
