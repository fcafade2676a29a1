"""nvs.train"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import torch

from nvs import progress
from nvs.api.method_choice import choose_method, fit_size_to_budget, settle_corrections
from nvs.api.watching import viewer_address, watched
from nvs.arguments import MAX_COUNT, check_count, coerce_arguments
from nvs.distributed import Communicator
from nvs.errors import NvsError, translate_oom
from nvs.evaluation.stored import remove_outdated_scores
from nvs.models.method import Method, Trainer, TrainingSet
from nvs.models.registry import make_method
from nvs.project.corrections import Corrections
from nvs.project.directory import open_project
from nvs.project.runs import Run, RunConfig, check_name_is_free, create_run, held_out_names, open_run
from nvs.training.budget import Budget, parse_duration
from nvs.training.camera_opt.defaults import choose_corrections
from nvs.training.checkpoints import Spent, TrainingState, load_checkpoint, load_model, only_writer, save_checkpoint
from nvs.training.launch import MAX_RANKS, joined
from nvs.training.loop import Outcome, batch_size, train_run
from nvs.training.photo_errors import PoorFit
from nvs.training.session import training_set
from nvs.training.worker import follow
from nvs.viewer.address import HOST, PORT, Address

_MOST_BATCH = 1024
_CAP_LIMITS = 16, 100_000_000


@dataclass(frozen=True)
class TrainResult:
    project: Path
    run: str
    method: str
    device: str
    model: Path
    finished: bool  # false after Ctrl-C: the model can be used, and the run resumed
    steps: int
    seconds: float  # in the training loop, over all sittings
    training_psnr: float | None  # on the latest training photos
    held_out: int  # views
    counts: dict[str, int]  # such as splats
    refine_poses: bool  # this and the next: whether the run fits them, by request or by default
    appearance: bool
    ranks: int  # processes, in this sitting
    batch: int
    poor_fits: list[PoorFit]  # photos that a finished run fits far worse than the rest, the worst first


@translate_oom("train a smaller model (--size small, --max-splats) or on smaller pictures (`nvs process --max-size`)")
@coerce_arguments()
def train(
    *,
    project: str | Path | None = None,
    method: str | None = None,
    size: str | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    name: str | None = None,
    resume: bool = False,
    from_run: str | None = None,
    holdout: int | None = None,
    seed: int | None = None,
    surface: bool = False,
    refine_poses: bool | None = None,
    appearance: bool | None = None,
    max_splats: int | None = None,
    gpus: int | None = None,
    batch: int | None = None,
    view: bool = False,
    host: str = HOST,
    port: int = PORT,
    device: str = "auto",
) -> TrainResult:
    """Fit a model to the project's photos, as a new run.

    method    "splat" unless `from_run` used another, or "barf" in a project without poses. See `nvs.methods()`.
    size      Of a published method: "small" or "paper". The default is "small", unless a GPU is given at least a
              quarter of the paper's schedule. With no budget, "paper" takes the paper's steps.
    time      The training loop's budget: seconds, or text such as "90s" or "5m".
    steps     The budget in steps instead. With the same `seed` (default 0), this repeats exactly on the CPU.
              With neither, the budget follows the capture and the device.
    name      The run's name; by default METHOD-1, METHOD-2, and so on.
    resume    Spend what is left of the budget of the run `name`, or of the latest unfinished one.
    from_run  Start from this run's model and corrections, and hold out the same views.
    holdout   Keep every Nth photo by name, starting with the first, for `eval`. A dataset's own test split wins.
    surface   Train for an accurate mesh: slower steps, and slightly worse pictures. A run from such a run does too.
    refine_poses, appearance
              Also fit a correction to each photo's pose; each photo's exposure and white balance, and vignetting.
              By default these follow the capture, or `from_run`.
    max_splats
              The cap that the number of splats grows to. By default it follows the capture, budget and free memory.
    gpus      Train in this many processes, each on a GPU; with device="cpu", on the CPU. Under torchrun, leave it out
              and call this function in every process.
    batch     How many steps start from the same model, shared among the processes; by default one for each.
    view      Show the run in a browser while it trains, at `host` and `port` as for `nvs.view`.

    Ctrl-C, SIGTERM or SIGHUP ends training after the step in hand, saves the run, and returns a result that is not
    `finished`.
    """
    address = viewer_address(view, host, port)
    for option, value, *limits in (
        ("steps", steps, 0, MAX_COUNT),
        ("holdout", holdout, 2, MAX_COUNT),
        ("seed", seed, 0, MAX_COUNT),
        ("max-splats", max_splats, *_CAP_LIMITS),
        ("gpus", gpus, 1, MAX_RANKS),
        ("batch", batch, 1, _MOST_BATCH),
    ):
        if value is not None:
            check_count(f"--{option}", value, *limits)
    if resume:
        options = {"method": method, "time": time, "steps": steps, "from": from_run, "holdout": holdout, "seed": seed}
        options |= {"surface": surface or None, "size": size, "max-splats": max_splats, "batch": batch}
        for option, switch in (("refine-poses", refine_poses), ("appearance", appearance)):
            options[option if switch else f"no-{option}"] = switch
        if given := [f"--{option}" for option, value in options.items() if value is not None]:
            raise NvsError(
                f"--resume keeps a run's own settings, so leave out {' and '.join(given)}. "
                "To train a model further with others, use --from RUN."
            )
        return _resume(open_run(open_project(project), name, needs_model=False), device, gpus, address)

    if time is not None and steps is not None:
        raise NvsError("Give --time or --steps, not both.")
    seconds = None if time is None else parse_duration(time)
    opened = open_project(project)
    check_name_is_free(opened, name)
    parent = None if from_run is None else open_run(opened, from_run)
    held_out = held_out_names(opened, holdout)
    if parent is not None:
        if method not in (None, parent.config.method) or (holdout is not None and held_out != parent.config.held_out):
            raise NvsError(
                f"A run from '{parent.name}' keeps its method and held-out views: drop --method and --holdout."
            )
        method, held_out = parent.config.method, parent.config.held_out
        refine_poses = parent.config.refine_poses if refine_poses is None else refine_poses
        appearance = parent.config.appearance if appearance is None else appearance
        if not parent.finished:
            progress.note(f"The run '{parent.name}' has not finished training; this starts from its last checkpoint.")
    inherited = _corrections_of(parent)

    chosen = choose_method(opened, method, parent, size, surface, max_splats)
    refine_poses, appearance = settle_corrections(
        opened.has_poses or parent is not None, chosen, refine_poses, appearance
    )
    if not chosen.traits.takes_steps:
        if parent is not None or gpus not in (None, 1):
            raise NvsError(f"{chosen.name} does no training, so leave out {'--from' if parent else '--gpus'}.")
        progress.note(f"{chosen.name} needs no training, so it takes no steps and has no budget.")
        steps, seconds = 0, None
    with ExitStack() as stack:
        comm, own_device = stack.enter_context(joined(opened.root, device, gpus, chosen.traits.kernels))
        if not comm.is_main:
            return _result(*follow(opened, comm, own_device), comm)
        budget = Budget(steps, seconds)
        if parent is None:
            chosen, budget = fit_size_to_budget(chosen, size, budget, own_device)
        data = stack.enter_context(training_set(opened, held_out, own_device))
        if budget.steps is None and budget.seconds is None:
            budget = Budget(None, chosen.default_seconds(data))
        if chosen.traits.takes_steps:
            progress.note(f"Training for {budget} on {len(data.photos)} photos, {_where(own_device, comm)}.")
        with ThreadPoolExecutor(1) as aside:  # loading the kernels leaves the other cores idle
            corrections = aside.submit(choose_corrections, opened, data, refine_poses, appearance)
            trainer = _start(chosen, data, seed or 0, parent)
        refine_poses, appearance = corrections.result()
        config = RunConfig(
            method=chosen.name,
            settings=asdict(chosen),
            steps=budget.steps,
            seconds=budget.seconds,
            seed=seed or 0,
            held_out=held_out,
            parent=from_run,
            cameras_digest=opened.cameras_digest,
            source_digest=opened.source_digest,
            created=datetime.now(UTC).isoformat(timespec="microseconds"),
            refine_poses=refine_poses,
            appearance=appearance,
            batch=batch,
        )
        run = create_run(opened, name, config)
        with only_writer(run):
            return _spend(run, TrainingState.fresh(run, data, trainer, inherited), comm, address)


def _resume(run: Run, device: str, gpus: int | None, address: Address | None) -> TrainResult:
    config = run.config
    method = make_method(config.method, config.settings)
    with joined(run.project.root, device, gpus, method.traits.kernels) as (comm, own_device):
        if not comm.is_main:
            return _result(*follow(run.project, comm, own_device), comm)
        with only_writer(run), training_set(run.project, config.held_out, own_device) as data:
            _check_resumable(run)
            budget = Budget(config.steps, config.seconds)
            progress.note(f"Resuming '{run.name}', a run of {budget}, {_where(own_device, comm)}.")
            return _spend(run, _saved_state(run, method, data), comm, address)


def _saved_state(run: Run, method: Method, data: TrainingSet) -> TrainingState:
    """The most that the run's folder holds: a checkpoint, a model alone, or only where the run started from."""
    if run.state_path.exists():
        return load_checkpoint(run, method, data)
    start, spent = None, Spent()
    if (reached := run.saved_progress) is not None:
        start, spent = run, Spent(reached.steps, reached.seconds)
        progress.note(
            f"{run.state_path} is missing, so this goes on from the model of step {reached.steps:,} with a fresh "
            "optimiser. The result will differ a little from an unbroken run's."
        )
    elif run.config.parent is not None:
        start = open_run(run.project, run.config.parent)
    state = TrainingState.fresh(run, data, _start(method, data, run.config.seed, start), _corrections_of(start))
    return replace(state, spent=spent)


def _check_resumable(run: Run) -> None:
    if run.finished:
        raise NvsError(f"The run '{run.name}' has finished. To train it further, use --from with its name.")
    if not run.matches_images:
        raise NvsError(
            f"The project's pictures or masks have changed since '{run.name}' began. "
            "Start a new run with `nvs train`, or from this one's model with --from."
        )


def _start(method: Method, data: TrainingSet, seed: int, parent: Run | None) -> Trainer:
    with progress.task("Preparing the model"):
        return method.start(data, seed, None if parent is None else load_model(parent, data.device).tensors())


def _corrections_of(parent: Run | None) -> Corrections:
    return Corrections.none() if parent is None else parent.corrections


def _spend(run: Run, state: TrainingState, comm: Communicator, address: Address | None) -> TrainResult:
    if comm.size > 1:  # the others start from the checkpoint
        save_checkpoint(run, state)
        comm.announce(run.name)
    with watched(state.trainer, run, address) as shown:
        outcome = train_run(run, replace(state, trainer=shown), comm)
    remove_outdated_scores(run)
    return _result(run, state.trainer, outcome, comm)


def _result(run: Run, trainer: Trainer, outcome: Outcome, comm: Communicator) -> TrainResult:
    return TrainResult(
        project=run.project.root,
        run=run.name,
        method=run.config.method,
        device=str(trainer.model.device),
        model=run.model_path,
        finished=outcome.finished,
        steps=outcome.spent.steps,
        seconds=outcome.spent.seconds,
        training_psnr=outcome.psnr,
        held_out=len(run.config.held_out),
        counts=trainer.summary(),
        refine_poses=run.config.refine_poses,
        appearance=run.config.appearance,
        ranks=comm.size,
        batch=batch_size(run, comm),
        poor_fits=outcome.poor_fits,
    )


def _where(device: torch.device, comm: Communicator) -> str:
    threads = torch.get_num_threads()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{threads} CPU thread{'s' * (threads > 1)}"
    return f"on {name}" if comm.size == 1 else f"in {comm.size} processes, each on {name}"
