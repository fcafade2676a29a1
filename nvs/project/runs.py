"""Runs: the trained models of a project, each in runs/NAME."""

import re
import secrets
import shutil
from dataclasses import asdict, dataclass
from itertools import count, groupby
from pathlib import Path
from typing import Any

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.files import read_json, write_json
from nvs.formats.records import record_from_json
from nvs.project.corrections import Corrections, read_corrections
from nvs.project.directory import Project
from nvs.project.views import View

_NAME = re.compile(r"\w([\w .+-]{0,78}[\w+-])?")


@dataclass(frozen=True)
class RunConfig:
    """All that is fixed when a run starts."""

    method: str
    settings: dict[str, Any]  # the fields of the method's dataclass
    steps: int | None  # the budget is one of steps and seconds
    seconds: float | None
    seed: int
    held_out: list[str]  # the names of the views that are kept from training, to be scored
    parent: str | None  # the run whose model this one started from
    cameras_digest: str  # Project.cameras_digest: a model fits only the cameras that it was trained on
    source_digest: str  # Project.source_digest: a posed source can change its pictures or masks and keep its cameras
    created: str  # ISO 8601, UTC
    refine_poses: bool
    appearance: bool
    batch: int | None = None  # steps that start from the same model; None: one for each rank

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.seconds is None) or min(self.steps or 0, self.seconds or 0, self.seed) < 0:
            raise TypeError('it needs one of "steps" and "seconds", and neither that nor "seed" can be negative')
        if self.batch is not None and self.batch < 1:
            raise TypeError('"batch" must be 1 or more')


@dataclass(frozen=True)
class Run:
    project: Project
    name: str
    config: RunConfig

    @property
    def folder(self) -> Path:
        return self.project.own_path(f"runs/{self.name}")

    @property
    def model_path(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def state_path(self) -> Path:
        """All that resuming needs. It is removed when the budget is spent."""
        return self.folder / "state.safetensors"

    @property
    def corrections_path(self) -> Path:
        return self.folder / "corrections.json"

    @property
    def log_path(self) -> Path:
        return self.folder / "log.jsonl"

    @property
    def metrics_path(self) -> Path:
        return self.folder / "metrics.json"

    @property
    def has_model(self) -> bool:
        return self.model_path.is_file()

    @property
    def finished(self) -> bool:
        return self.has_model and not self.state_path.exists()

    @property
    def fits_project(self) -> bool:
        """False once the project has been processed again into other cameras."""
        return self.config.cameras_digest == self.project.cameras_digest

    @property
    def learnt_these_pictures(self) -> bool:
        return self.fits_project and self.config.source_digest == self.project.source_digest

    @property
    def corrections(self) -> Corrections:
        """As last saved. A run that fits none may still have those of the run that it started from."""
        expected = self.has_model and (self.config.refine_poses or self.config.appearance)
        if not (expected or self.corrections_path.exists()):
            return Corrections.none()
        trained_on = [view.name for view in views_to_train_on(self.project, self.config.held_out)]
        return read_corrections(self.corrections_path, {*trained_on, *self.config.held_out})

    @property
    def training_views(self) -> list[View]:
        """With the cameras that the model was fitted to."""
        return list(map(self.corrections.moved, views_to_train_on(self.project, self.config.held_out)))

    @property
    def held_out_views(self) -> list[View]:
        """With their cameras in the model's frame."""
        held_out, corrections = set(self.config.held_out), self.corrections
        return [corrections.moved(view) for view in self.project.views if view.name in held_out]


def held_out_names(project: Project, every: int | None) -> list[str]:
    """The dataset's own test split, or failing that its validation split; else every Nth photo, from the first."""
    for split in ("test", "val"):
        if names := [view.name for view in project.views if view.split == split]:
            if every is not None:
                progress.note(f"The dataset has its own {split} split, which is held out in place of --holdout.")
            return names
    if every is None:
        return []
    if not project.has_poses:
        raise NvsError(
            "The project has no poses, and a photo that is held out would never get one. Leave out --holdout."
        )
    # The views of a panorama count as one photo: each would give its neighbours away.
    photos = [list(views) for _, views in groupby(project.views, key=lambda view: view.panorama or view)]
    return [view.name for views in photos[::every] for view in views]


def views_to_train_on(project: Project, held_out: list[str]) -> list[View]:
    kept_back = set(held_out)
    return [view for view in project.views if view.name not in kept_back and view.split in (None, "train")]


def check_name_is_free(project: Project, name: str | None) -> None:
    if name is not None and (project.runs_folder / _checked(name)).exists():
        raise _taken(name)


def create_run(project: Project, name: str | None, config: RunConfig) -> Run:
    """Start a run in a folder of its own. Without a name it is METHOD-1, METHOD-2, and so on."""
    content = asdict(config)
    if name is None:
        name = next(each for number in count(1) if _claim(project, each := f"{config.method}-{number}", content))
    elif not _claim(project, _checked(name), content):
        raise _taken(name)
    return Run(project, name, config)


def list_runs(project: Project) -> list[Run]:
    """Oldest first. A folder without a readable config.json is not a run."""
    runs = []
    for path in project.runs_folder.glob("*/config.json"):
        try:
            runs.append(_read_run(project, _checked(path.parent.name)))
        except NvsError:
            continue
    return sorted(runs, key=lambda run: run.config.created)


def open_run(project: Project, name: str | None = None, *, needs_model: bool = True) -> Run:
    """The run of that name, or the latest that fits the project. If no model is needed, an unfinished one wins."""
    if name is None:
        runs = [run for run in list_runs(project) if run.fits_project and (run.has_model or not needs_model)]
        if not runs:
            missing = "trained model" if needs_model else "run"
            raise NvsError(f"The project {project.root} has no {missing} yet. Run `nvs train` first.")
        return runs[-1] if needs_model else max(reversed(runs), key=lambda run: not run.finished)
    if not (project.runs_folder / _checked(name)).is_dir():
        known = ", ".join(run.name for run in list_runs(project)) or "none"
        raise NvsError(f"The project has no run called '{name}'. Its runs: {known}.")
    run = _read_run(project, name)
    if not run.fits_project:
        raise NvsError(f"The run '{name}' was trained before the project's cameras changed. Run `nvs train` again.")
    if needs_model and not run.has_model:
        raise NvsError(f"The run '{name}' has no model yet. Continue it with `nvs train --resume --name {name}`.")
    return run


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise NvsError(f"{name!r} cannot name a run. Use up to 80 letters, digits, spaces and any of _ . + -")
    return name


def _taken(name: str) -> NvsError:
    return NvsError(f"The run '{name}' exists already. Choose another --name, or continue it with --resume.")


def _claim(project: Project, name: str, config: dict[str, Any]) -> bool:
    """The folder appears with its config in it, so that a kill never leaves a name taken by nothing."""
    folder, partial = project.runs_folder / name, project.runs_folder / f".partial-{secrets.token_hex(6)}"
    if folder.exists() or folder.is_symlink():
        return False
    try:
        write_json(partial / "config.json", config)
        partial.rename(folder)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)
        if folder.exists():  # another process was quicker
            return False
        raise
    return True


def _read_run(project: Project, name: str) -> Run:
    path = project.own_path(f"runs/{name}") / "config.json"
    try:
        return Run(project, name, record_from_json(RunConfig, read_json(path)))
    except TypeError as error:
        raise NvsError(f"{path} is damaged: {error}. Restore it, or start a new run with `nvs train`.") from error
