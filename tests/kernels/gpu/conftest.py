"""Triton either interprets or compiles, for the life of a process, so each stand-in for a GPU has a worker."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest


def _workers(count, initializer):
    if find_spec("triton") is None:
        pytest.skip("Triton has no build for this system")
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), initializer)


@pytest.fixture(scope="module")
def interpreter_worker():
    from tests.kernels.gpu import interpreter

    with _workers(1, interpreter.start) as pool:
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result()


@pytest.fixture
def compare(interpreter_worker):
    """Calls a comparison with the GPU's kernels standing in for the CPU's."""
    from tests.kernels.gpu.interpreter import interpreted

    return partial(interpreter_worker, interpreted)


@pytest.fixture(scope="module")
def compiler_workers():
    with _workers(min(3, os.cpu_count() or 1), None) as pool:
        yield pool
