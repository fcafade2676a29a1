"""A run is one trained model of a project, in runs/NAME. This file creates, finds and opens runs."""

import os
import re
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from datetime import datetime
from itertools import count, groupby
from pathlib import Path
from typing import Any, ClassVar

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.files import read_json, staging_folder, write_json
from nvs.formats.names import portable_name
from nvs.formats.typed_json import dataclass_from_json
from nvs.project.corrections import Corrections, read_corrections
from nvs.project.directory import Project
from nvs.project.run_progress import SavedProgress, read_log, read_saved_progress
from nvs.project.views import View

_NAME = re.compile(r"\w([\w .+-]{0,78}[\w+-])?")
_CONFIG, _MODEL, _STATE, _LOG = "config.json", "model.safetensors", "state.safetensors", "log.jsonl"
_LOGGED_SECONDS = 0.01  # the precision of a log's times


@dataclass(frozen=True)
class BaseConfig:
    """A run's config.json holds all that is fixed when the run starts. This part needs no project."""

    method: str
    settings: dict[str, Any]  # the fields of the method's dataclass
    steps: int | None  # the budget is one of steps and seconds
    seconds: float | None
    seed: int
    _: KW_ONLY
    batch: int | None = None  # steps that start from the same model; None: one for each rank
    weights: str | None = None  # the file of pretrained weights that the run started from

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.seconds is None) or min(self.steps or 0, self.seconds or 0, self.seed) < 0:
            raise TypeError('it needs one of "steps" and "seconds", and neither that nor "seed" can be negative')
        if self.batch is not None and self.batch < 1:
            raise TypeError('"batch" must be 1 or more')


@dataclass(frozen=True)
class RunConfig(BaseConfig):
    held_out: list[str]  # the names of the views that are kept from training, to be scored
    parent: str | None  # the run whose model this one started from
    cameras_digest: str  # Project.cameras_digest: a model fits only the cameras that it was trained on
    source_digest: str  # Project.source_digest: a posed source can change its pictures or masks and keep its cameras
    created: str  # ISO 8601, UTC
    refine_poses: bool
    appearance: bool
    sources: list[str] | None = None  # the names of the only views that it trains on; None: all that are not held out


@dataclass(frozen=True)
class _File:
    """A property of a run: the path of the file of this name in its folder."""

    name: str

    def __get__(self, run: "BaseRun", owner: type) -> Path:
        return run.folder / self.name


class BaseRun:
    """This is all that the training loop knows of a run: its config, and the folder that it writes."""

    name: str
    config: BaseConfig

    config_path, model_path, log_path = _File(_CONFIG), _File(_MODEL), _File(_LOG)
    corrections_path, metrics_path = _File("corrections.json"), _File("metrics.json")
    state_path = _File(_STATE)  # it holds all that resuming needs, and is removed when the budget is spent
    resume_command: ClassVar[str]

    @property
    def folder(self) -> Path:
        raise NotImplementedError

    @property
    def has_model(self) -> bool:
        return self.model_path.is_file()

    @property
    def saved_progress(self) -> SavedProgress | None:
        """This is None without a saved model, and raises NvsError if the model's file is damaged."""
        if not self.has_model:
            return None
        if (stated := read_saved_progress(self.model_path)) is not None:
            return stated
        # A model of nvs 0.1.0 does not say. Its state was removed at the end, and its log was saved with it.
        logged = self.logged_progress or SavedProgress(True, self.config.steps or 0)
        return SavedProgress(logged.finished and not self.state_path.exists(), logged.steps, logged.seconds)

    @property
    def logged_progress(self) -> SavedProgress | None:
        if not (log := read_log(self.log_path)):
            return None
        config, steps, seconds = self.config, int(log[-1]["step"]), log[-1]["seconds"]
        finished = steps >= (config.steps or 0) and seconds + _LOGGED_SECONDS >= (config.seconds or 0)
        return SavedProgress(finished, steps, seconds)

    @property
    def finished(self) -> bool:
        """Whether it has a readable model on which the whole budget was spent."""
        with suppress(NvsError):
            return (reached := self.saved_progress) is not None and reached.finished
        return False


@dataclass(frozen=True)
class Run(BaseRun):
    project: Project
    name: str
    config: RunConfig
    _model_stamp: tuple[int, int] | None = field(default=None, compare=False)  # its file's, when the run was opened

    resume_command: ClassVar[str] = "nvs train --resume"

    @property
    def folder(self) -> Path:
        return self.project.own_path(f"runs/{self.name}")

    @property
    def model_was_replaced(self) -> bool:
        """Whether training has saved another model since the run was opened."""
        return _stamp(self.model_path) != self._model_stamp

    @property
    def matches_cameras(self) -> bool:
        """This is false once the project has been processed again into other cameras."""
        return self.config.cameras_digest == self.project.cameras_digest

    @property
    def matches_images(self) -> bool:
        return self.matches_cameras and self.config.source_digest == self.project.source_digest

    @property
    def corrections(self) -> Corrections:
        """They are as last saved. A run that fits none may still have those of the run that it started from."""
        expected = self.has_model and (self.config.refine_poses or self.config.appearance)
        if not (expected or self.corrections_path.exists()):
            return Corrections.none()
        trained_on = [view.name for view in views_to_train_on(self.project, self.config.held_out, self.config.sources)]
        return read_corrections(self.corrections_path, {*trained_on, *self.config.held_out})

    @property
    def training_views(self) -> list[View]:
        """These have the refined cameras that the model was fitted to."""
        return list(
            map(self.corrections.refined, views_to_train_on(self.project, self.config.held_out, self.config.sources))
        )

    @property
    def held_out_views(self) -> list[View]:
        """Their cameras are in the model's frame."""
        held_out, corrections = set(self.config.held_out), self.corrections
        return [corrections.refined(view) for view in self.project.views if view.name in held_out]


def held_out_names(project: Project, every: int | None) -> list[str]:
    """Hold out the dataset's test split, or else its validation split, or else every Nth photo from the first."""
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


def views_to_train_on(project: Project, held_out: list[str], sources: list[str] | None = None) -> list[View]:
    names = set(held_out) | (set() if sources is None else {view.name for view in project.views} - set(sources))
    return [view for view in project.views if view.name not in names and view.split in (None, "train")]


def check_name_is_free(project: Project, name: str | None) -> None:
    if name is not None and (project.runs_folder / _checked_new(name)).exists():
        raise _taken(name)


def create_run(project: Project, name: str | None, config: RunConfig) -> Run:
    """Start a run in a folder of its own. Without a name it is METHOD-1, METHOD-2, and so on."""
    content = asdict(config)
    if name is None:
        name = next(
            each for number in count(1) if _create_folder(project, each := f"{config.method}-{number}", content)
        )
    elif not _create_folder(project, _checked_new(name), content):
        raise _taken(name)
    return Run(project, name, config)


def list_runs(project: Project) -> list[Run]:
    """Return the runs that can be opened, oldest first."""
    return scan_runs(project)[0]


def scan_runs(project: Project) -> tuple[list[Run], dict[str, str]]:
    """Return the runs that can be opened, oldest first, and by name what is wrong with each of the others."""
    runs, damaged = [], {}
    for folder in sorted(project.runs_folder.glob("[!.]*")):
        if _own_files(folder):
            try:
                runs.append(_read_run(project, _checked(folder.name)))
            except NvsError as error:
                damaged[folder.name] = str(error)
    return sorted(runs, key=lambda run: run.config.created), damaged


def open_run(project: Project, name: str | None = None, *, needs_model: bool = True) -> Run:
    """Open the named run, or the latest that fits the project. If no model is needed, an unfinished one wins."""
    if name is None:
        run = _latest_run(project, needs_model)
    elif (project.runs_folder / _checked(name)).is_dir():
        run = _read_run(project, name)
    else:
        known = ", ".join(run.name for run in list_runs(project)) or "none"
        raise NvsError(f"The project has no run called '{name}'. Its runs: {known}.")
    if not run.matches_cameras:
        raise NvsError(f"The run '{run.name}' was trained before the project's cameras changed. Run `nvs train` again.")
    if needs_model and run.saved_progress is None:
        raise NvsError(_why_no_model(run))
    return run


def _latest_run(project: Project, needs_model: bool) -> Run:
    """An older run never stands in for a damaged one, and stands in for any other only with a note."""
    runs, damaged = scan_runs(project)
    usable = [run for run in runs if run.matches_cameras and (run.has_model or not needs_model)]
    if not usable:
        if damaged:
            raise NvsError(next(f"The run '{name}' cannot be opened. {cause}" for name, cause in damaged.items()))
        if not runs:
            missing = "trained model" if needs_model else "run"
            raise NvsError(f"The project {project.root} has no {missing} yet. Run `nvs train` first.")
        return runs[-1]  # to be refused with its own cause
    chosen = usable[-1] if needs_model else max(reversed(usable), key=lambda run: not run.finished)
    instead = f"To use '{chosen.name}' instead, name it with {'--run' if needs_model else '--name'}."
    for name, cause in damaged.items():
        if not _is_older(project.runs_folder / name, chosen):
            raise NvsError(f"The run '{name}' may be the latest, and cannot be opened. {cause} {instead}")
    for newer in runs[runs.index(chosen) + 1 :] if needs_model else ():
        if newer.matches_cameras and _lost_its_model(newer):
            raise NvsError(f"{_why_no_model(newer)} {instead}")
        reason = "has no model yet" if newer.matches_cameras else "was trained on other cameras"
        progress.note(f"Using the run '{chosen.name}': the newer '{newer.name}' {reason}.")
    return chosen


def _own_files(folder: Path) -> list[Path]:
    """A folder with none of these is not a run."""
    return [folder / name for name in (_CONFIG, _MODEL, _STATE, _LOG) if os.path.isfile(folder / name)]  # noqa: PTH113


def _is_older(folder: Path, run: Run) -> bool:
    """Whether the run in `folder` is certainly older: one of its files was written before `run` began."""
    with suppress(ValueError):
        began = datetime.fromisoformat(run.config.created).timestamp()
        return any(path.stat().st_mtime < began for path in _own_files(folder))
    return False


def _lost_its_model(run: Run) -> bool:
    return (logged := run.logged_progress) is not None and logged.finished


def _why_no_model(run: Run) -> str:
    if _lost_its_model(run):
        return f"The run '{run.name}' has finished, but {run.model_path} is missing. Restore it, or train again."
    return f"The run '{run.name}' has no model yet. Continue it with `nvs train --resume --name {run.name}`."


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_ino, status.st_mtime_ns
    return None


def _checked_new(name: str) -> str:
    """A project should open on any system. Runs that have such a name already still open where they can."""
    if portable_name(_checked(name)) != name:
        raise NvsError(f"{name!r} cannot name a run: Windows keeps that name for a device. Choose another.")
    return name


def _checked(name: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise NvsError(f"{name!r} cannot name a run. Use up to 80 letters, digits, spaces and any of _ . + -")
    return name


def _taken(name: str) -> NvsError:
    return NvsError(f"The run '{name}' exists already. Choose another --name, or continue it with --resume.")


def _create_folder(project: Project, name: str, config: dict[str, Any]) -> bool:
    """The folder appears with its config in it, so that a kill never leaves a name taken by nothing."""
    folder = project.runs_folder / name
    if folder.exists() or folder.is_symlink():
        return False
    try:
        with staging_folder(project.runs_folder) as partial:
            write_json(partial / _CONFIG, config)
            partial.rename(folder)
    except OSError:
        if folder.exists():  # another process was quicker
            return False
        raise
    return True


def _read_run(project: Project, name: str) -> Run:
    path = project.own_path(f"runs/{name}") / _CONFIG
    try:
        return Run(project, name, dataclass_from_json(RunConfig, read_json(path)), _stamp(path.with_name(_MODEL)))
    except (NvsError, TypeError) as error:
        fault = f"damaged: {error}" if isinstance(error, TypeError) else "missing or damaged"
        raise NvsError(f"{path} is {fault}. Restore it, or start a new run with `nvs train`.") from error
