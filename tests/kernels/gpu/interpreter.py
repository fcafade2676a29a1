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
    import triton.language as tl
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
    # The interpreter patches all of Triton again at every call of a function, which is slow. Once will do.
    for module in (tl, tl.core):
        interpreter._patch_lang(SimpleNamespace(__globals__={"tl": module}))
    interpreter.InterpretedFunction.__call__ = lambda self, *arguments, **options: self.rewrite()(*arguments, **options)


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
