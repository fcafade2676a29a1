"""Runs a public function again and again, each time killed or starved of disk at a later change to the file system.

    python -m tests.support.killing kill|full FUNCTION ARGUMENTS_AS_JSON START OUT [STRIDE]

Each try is a forked child, which spares it the imports, and works on a copy of the folder START in OUT/N/.
"""

import errno
import importlib
import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from nvs.errors import NvsError

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "open")
_DONE, _REFUSED = 0, 7


def wrecks(failure, function, arguments, start, out, stride=1):
    """The folders that the failures left, in order."""
    from tests.cli.running import run_python

    run_python("-m", __name__, failure, function, json.dumps(arguments, default=str), start, out, stride)
    return sorted(out.iterdir(), key=lambda folder: int(folder.name))[:-1]


def _try(failure, call, fatal):
    changes, here = count(), str(Path.cwd())

    def watch(event, details):
        if event not in _CHANGES or (event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if isinstance(details[0], int) or not os.path.abspath(details[0]).startswith(here) or next(changes) < fatal:  # noqa: PTH100
            return
        if failure == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif event in ("open", "os.mkdir") and not Path(details[0]).exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(details[0]))

    sys.addaudithook(watch)
    try:
        call()
    except (NvsError, OSError):
        os._exit(_REFUSED)
    os._exit(_DONE)


def main(failure, function, arguments, start, out, stride):
    work = getattr(importlib.import_module(f"nvs.api.{function}"), function)
    if function == "train":
        sys.modules["nvs.training.loop"].CHECKPOINT_SECONDS = 0
    if function != "process":  # load the kernels once, on this thread alone: a child inherits no other
        torch = importlib.import_module("torch")
        torch.set_num_threads(1)
        importlib.import_module("nvs.kernels.selftest.splats").run_splat_kernels(torch.device("cpu"))
    for fatal in count(0, int(stride)):
        os.chdir(shutil.copytree(start, Path(out, str(fatal))))
        if not (child := os.fork()):
            _try(failure, lambda: work(**json.loads(arguments)), fatal)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (_DONE, -signal.SIGKILL if failure == "kill" else _REFUSED), status
        if status == _DONE:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
