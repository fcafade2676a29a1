"""This module compiles kernels in a second process, on a core that a first run would leave idle.

That process runs a tiny workload, which fills the kernel cache. The first process never waits for it, but compiles
whatever it does not find there. A thread would not do, since the compiler holds the GIL.
"""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from nvs.kernels.cpu.runtime.cache import cache_folder
from nvs.subprocesses import module_command


@contextmanager
def precompiling(module: str) -> Iterator[None]:
    """Run a module as a program during the block, if there is a core for it and it has not run for this cache yet."""
    with ExitStack() as stack:
        if torch.get_num_threads() > 1 and (folder := cache_folder()) is not None:
            with suppress(OSError):  # The marker exists, or the cache cannot be written.
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{module}.started").touch(exist_ok=False)
                command, environment = module_command(module)
                silent = subprocess.DEVNULL
                process = subprocess.Popen(command, env=environment, stdin=silent, stdout=silent, stderr=silent)
                stack.callback(process.wait)
                stack.callback(process.kill)
        yield
