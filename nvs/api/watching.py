"""`nvs train --view`"""

from collections.abc import Iterator
from contextlib import contextmanager

from nvs import progress
from nvs.errors import NvsError
from nvs.models.method import Trainer
from nvs.project.runs import Run
from nvs.viewer.address import HOST, PORT, Address


def viewer_address(view: bool, host: str, port: int) -> Address | None:
    if not view and (host, port) != (HOST, PORT):
        raise NvsError("--host and --port are the viewer's. Add --view, or leave them out.")
    return Address.checked(host, port) if view else None


@contextmanager
def watched(trainer: Trainer, run: Run, address: Address | None) -> Iterator[Trainer]:
    """The learner to train, shown at the address if there is one."""
    if address is None:
        yield trainer
        return
    # Not at the top: training alone needs no viser.
    from nvs.viewer.exhibit import Exhibit
    from nvs.viewer.server import listening
    from nvs.viewer.viewer import Viewer
    from nvs.viewer.watching import Watched

    with listening(address) as (server, url):
        viewer = Viewer(server, Exhibit.of_project(run.project, run), trainer.model)
        progress.announce(f"The viewer is at {url} while this trains.")
        cause = "Training has failed. The terminal says why."
        try:
            yield Watched(trainer, viewer)
            cause = "Training has finished." if run.finished else "Training was stopped."
        finally:
            viewer.close(cause)
