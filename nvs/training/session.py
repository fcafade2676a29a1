"""A training session: it starts a new run or resumes one, on one rank or several, and hands it to the loop.

`nvs train --gpus` also runs this module as the program of each rank other than the main one.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import torch

from nvs import progress
from nvs.distributed import Communicator
from nvs.errors import NvsError
from nvs.evaluation.report import remove_outdated_scores
from nvs.meshing.proxy import ProjectMesher
from nvs.models.base import Model
from nvs.models.load import load_model
from nvs.models.method import Method, Trainer, TrainingSet
from nvs.models.registry import make_method
from nvs.project.corrections import Corrections
from nvs.project.directory import Project, open_project
from nvs.project.photos import PhotoCache
from nvs.project.runs import Run, RunConfig, check_name_is_free, create_run, held_out_names, open_run, views_to_train_on
from nvs.training.budget import Budget, Elapsed
from nvs.training.camera_opt.defaults import choose_corrections
from nvs.training.checkpoints import locked, save_checkpoint
from nvs.training.launch import describe_hardware, launched, serve_as_rank
from nvs.training.loop import Callback, LoopResult, train_run
from nvs.training.options import TrainOptions, choose_method, choose_weights, fit_size_to_budget, settle_corrections
from nvs.training.photo_errors import PoorFit
from nvs.training.sources import choose_sources
from nvs.training.state import ProjectState
from nvs.training.weights import Weights

# Such as the viewer. It is entered when training begins, and yields what the loop calls after each batch.
Observer = Callable[[Run, Model], AbstractContextManager[Callback]]


@dataclass(frozen=True)
class TrainResult(LoopResult):
    project: Path
    run: str
    model: Path
    held_out: int  # views
    refine_poses: bool  # this and the next: whether the run fits them, by request or by default
    appearance: bool
    poor_fits: list[PoorFit]  # photos that a finished run fits far worse than the rest, the worst first


def start(project: Project, options: TrainOptions, observer: Observer | None = None) -> TrainResult:
    """Create a run, and train it."""
    check_name_is_free(project, options.name)
    parent, held_out, sources = _parent_and_split(project, options)
    corrections = parent.corrections if parent else Corrections.none()
    budget, seed = options.budget, options.seed or 0
    weights = choose_weights(options, parent)
    method, values = choose_method(project, options, parent, weights)
    requested = settle_corrections(project, options, parent, method)
    if not method.traits.takes_steps:
        if parent is not None or options.gpus not in (None, 1):
            raise NvsError(f"{method.name} does no training, so leave out {'--from' if parent else '--gpus'}.")
        progress.note(f"{method.name} needs no training, so it takes no steps and has no budget.")
        budget = Budget(0, None)
    if method.traits.is_pretrained:
        budget = budget or Budget(0, None)
    with ExitStack() as stack:
        comm, device = stack.enter_context(
            launched((__name__, project.root), options.device, options.gpus, method.traits.kernels)
        )
        if not comm.is_main:
            return _join(project, comm, device)
        if parent is None and weights is None:
            method, budget = fit_size_to_budget(method, options.size, budget, device)
        method = method.updated(values)
        data = stack.enter_context(_training_set(project, held_out, sources, device))
        budget = budget or _default_budget(method, data)
        _announce(method, budget, len(data.photos), describe_hardware(device, comm))
        with ThreadPoolExecutor(1) as pool:  # loading the kernels leaves the other cores idle
            choice = pool.submit(choose_corrections, project, data, *requested)
            trainer = _new_trainer(method, data, seed, weights or parent)
        for name, reason in method.ignored_settings(trainer.model).items():
            if name in values:
                raise NvsError(f"{name} would have no effect, because {reason}. Leave it out of --set.")
        refine_poses, appearance = choice.result()
        config = RunConfig(
            method=method.name,
            settings=asdict(method),
            steps=budget.steps,
            seconds=budget.seconds,
            seed=seed,
            held_out=held_out,
            parent=options.from_run,
            cameras_digest=project.cameras_digest,
            source_digest=project.source_digest,
            created=datetime.now(UTC).isoformat(timespec="microseconds"),
            refine_poses=refine_poses,
            appearance=appearance,
            sources=sources,
            batch=options.batch,
            weights=None if weights is None else weights.path.name,
        )
        run = create_run(project, options.name, config)
        with locked(run):
            return _train(run, ProjectState.fresh(run, data, trainer, corrections, Elapsed()), comm, observer)


def resume(project: Project, options: TrainOptions, observer: Observer | None = None) -> TrainResult:
    """Spend what is left of the budget of the named run, or of the latest unfinished one."""
    run = open_run(project, options.name, needs_model=False)
    method = make_method(run.config.method, run.config.settings)
    with launched((__name__, project.root), options.device, options.gpus, method.traits.kernels) as (comm, device):
        if not comm.is_main:
            return _join(project, comm, device)
        with locked(run), _training_set(project, run.config.held_out, run.config.sources, device) as data:
            if run.finished:
                raise NvsError(f"The run '{run.name}' has finished. To train it further, use --from with its name.")
            if not run.matches_images:
                raise NvsError(
                    f"The project's pictures or masks have changed since '{run.name}' began. "
                    "Start a new run with `nvs train`, or from this one's model with --from."
                )
            progress.note(f"Resuming '{run.name}', a run of {Budget.of(run)}, {describe_hardware(device, comm)}.")
            return _train(run, _saved_state(run, method, data), comm, observer)


def _join(project: Project, comm: Communicator, device: torch.device) -> TrainResult:
    """On a rank other than the main one, wait for the name of a run, and train that from its checkpoint."""
    name = comm.broadcast_text()
    if not (project.runs_folder / name).is_dir():
        raise NvsError(f"This process cannot see the new run '{name}'. All machines must share the project's folder.")
    run = open_run(project, name)
    with _training_set(project, run.config.held_out, run.config.sources, device) as data:
        state = ProjectState.load(run, make_method(run.config.method, run.config.settings), data)
        # The gradients and errors in the checkpoint must count only once, on the main rank.
        state.camera_optimizer.zero_grad()
        state.photo_errors.sums.zero_()
        return _result(run, *train_run(run, state, comm))


def _train(run: Run, state: ProjectState, comm: Communicator, observer: Observer | None) -> TrainResult:
    # The other ranks start from the checkpoint. So does a run that is killed early, whose file of weights may be gone.
    if comm.size > 1 or (run.config.weights and run.config.steps != 0):
        save_checkpoint(run, state)
    if comm.size > 1:
        comm.broadcast_text(run.name)
    with observer(run, state.trainer.model) if observer else nullcontext() as callback:
        result = _result(run, *train_run(run, state, comm, callback))
    remove_outdated_scores(run)
    return result


def _announce(method: Method, budget: Budget, count: int, hardware: str) -> None:
    """Say what the run is about to do, or refuse to tune on too few photos."""
    photos = f"{count} photo{'s' * (count > 1)}"
    if method.traits.is_pretrained and budget.steps == 0:
        progress.note(f"Applying {method.name} to {photos} as it is. --time or --steps tunes it.")
    elif method.traits.is_pretrained and count <= method.traits.min_sources:
        raise NvsError(
            f"Tuning renders each photo from the others, so {method.name} needs more than {photos}. "
            "Give more --sources, or --steps 0."
        )
    elif method.traits.takes_steps:
        progress.note(f"Training for {budget} on {photos}, {hardware}.")


def _result(run: Run, loop: LoopResult, poor_fits: list[PoorFit]) -> TrainResult:
    return TrainResult(
        **vars(loop),
        project=run.project.root,
        run=run.name,
        model=run.model_path,
        held_out=len(run.config.held_out),
        refine_poses=run.config.refine_poses,
        appearance=run.config.appearance,
        poor_fits=poor_fits,
    )


def _default_budget(method: Method, data: TrainingSet) -> Budget:
    steps = method.default_gpu_steps(data) if data.device.type == "cuda" else None
    return Budget(steps, method.default_seconds(data) if steps is None else None)


def _parent_and_split(project: Project, options: TrainOptions) -> tuple[Run | None, list[str], list[str] | None]:
    """Return the run to start from, the names of the held-out views, and those of the sources if they are chosen."""
    parent = None if options.from_run is None else open_run(project, options.from_run)
    held_out = held_out_names(project, options.holdout)
    if parent is None:
        if options.sources is None:
            return None, held_out, None
        sources = choose_sources(project, held_out, options.sources)
        others = [view.name for view in project.views if view.name not in sources and project.has_poses]
        return None, held_out or others, sources
    if options.method not in (None, parent.config.method) or (options.holdout and held_out != parent.config.held_out):
        raise NvsError(f"A run from '{parent.name}' keeps its method and held-out views: drop --method and --holdout.")
    if not parent.finished:
        progress.note(f"The run '{parent.name}' has not finished training; this starts from its last checkpoint.")
    return parent, parent.config.held_out, parent.config.sources


@contextmanager
def _training_set(
    project: Project, held_out: list[str], sources: list[str] | None, device: torch.device
) -> Iterator[TrainingSet]:
    if not (views := views_to_train_on(project, held_out, sources)):
        raise NvsError("No photo is left to train on: all are held out, or in the dataset's test split.")
    photos = PhotoCache(views, device)
    with photos.prefetching():
        yield TrainingSet(photos, *project.read_points(), project.has_alpha, project.has_poses, ProjectMesher(project))


def _saved_state(run: Run, method: Method, data: TrainingSet) -> ProjectState:
    """Return the most that the run's folder holds: a checkpoint, a model alone, or only the run's starting point."""
    if run.state_path.exists():
        return ProjectState.load(run, method, data)
    source, elapsed = None, Elapsed()
    if (saved := run.saved_progress) is not None:
        source, elapsed = run, Elapsed(saved.steps, saved.seconds)
        progress.note(
            f"{run.state_path} is missing, so this goes on from the model of step {saved.steps:,} with a fresh "
            "optimiser. The result will differ a little from an unbroken run's."
        )
    elif run.config.parent is not None:
        source = open_run(run.project, run.config.parent)
    elif run.config.weights is not None:
        raise NvsError(f"The run '{run.name}' stopped before it had saved its weights. Start a new one.")
    trainer = _new_trainer(method, data, run.config.seed, source)
    return ProjectState.fresh(run, data, trainer, source.corrections if source else Corrections.none(), elapsed)


def _new_trainer(method: Method, data: TrainingSet, seed: int, start: Run | Weights | None) -> Trainer:
    with progress.task("Preparing the model"):
        if isinstance(start, Run):
            return method.start(data, seed, load_model(start, data.device).tensors())
        return method.start(data, seed, None if start is None else start.tensors)


if __name__ == "__main__":
    serve_as_rank(lambda root, comm, device: _join(open_project(root), comm, device))
