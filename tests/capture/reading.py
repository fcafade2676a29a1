"""Reading a source as `process` does, without the work that follows."""

import numpy as np

from nvs import progress
from nvs.capture.images.masks import attach_masks
from nvs.capture.loaders.source import read_source
from tests.capture.datasets import HEIGHT, WIDTH, ring, save, write_colmap_text

NAMES = [f"{number}.png" for number in range(4)]


def read(source, masks=None, object_masks=None):
    """The capture, and all that the user is told."""
    notes, reporter = [], progress.Reporter()
    reporter.note = notes.append
    with progress.reporting_to(reporter):
        capture = read_source(source, list(filter(None, (masks, object_masks))))
        attach_masks(capture, masks, object_masks)
    return capture, "\n".join(notes)


def add_pictures(folder, names=NAMES, size=(WIDTH, HEIGHT)):
    for name in names:
        save(folder / name, np.full((size[1], size[0], 3), 128, np.uint8))


def add_files(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def add_model(folder, names=NAMES, k1=0.0):
    return write_colmap_text(folder, ring(len(names)), names, k1)


def paths_of(capture, root):
    return [shot.path.relative_to(root).as_posix() for shot in capture.shots]
