"""Opening what a run learns from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nvs.errors import NvsError
from nvs.models.method import TrainingSet
from nvs.project.directory import Project
from nvs.project.photos import PhotoCache
from nvs.project.runs import views_to_train_on


@contextmanager
def training_set(project: Project, held_out: list[str], device: torch.device) -> Iterator[TrainingSet]:
    views = views_to_train_on(project, held_out)
    if not views:
        raise NvsError("No photo is left to train on: all are held out, or in the dataset's test split.")
    photos = PhotoCache(views, device)
    with photos.prefetching():
        yield TrainingSet(photos, *project.read_points(), project.has_alpha, project.has_poses)
