"""Showing a run in the viewer while it trains, for `nvs train --view`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nvs import progress
from nvs.models.base import Model
from nvs.project.runs import Run
from nvs.viewer.address import Address
from nvs.viewer.exhibit import Exhibit
from nvs.viewer.server import listening
from nvs.viewer.viewer import Viewer


@contextmanager
def watching(address: Address, run: Run, model: Model) -> Iterator[Callable[[Model], None]]:
    """Serve the viewer, and yield the function that gives it a turn between two batches."""
    with listening(address) as (server, url):
        viewer = Viewer(server, Exhibit.of_project(run.project, run), model)
        progress.announce(f"The viewer is at {url} while this trains.")
        cause = "Training has failed. The terminal says why."
        try:
            yield viewer.watch
            cause = "Training has finished." if run.finished else "Training was stopped."
        finally:
            viewer.close(cause)
