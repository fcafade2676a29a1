"""A pretraining session starts or resumes a run on many scenes, hands it to the training loop, and writes the weights.

The run has no project. Its config, log and checkpoints are in the folder FILE.run, beside the file of weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import load_file

from nvs import progress
from nvs.distributed import Communicator
from nvs.errors import NvsError
from nvs.formats.files import read_json, write_json
from nvs.formats.typed_json import dataclass_from_json
from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.feed_forward.scenes import SceneSupply
from nvs.models.load import reading_tensors
from nvs.models.registry import METHODS, make_method
from nvs.project.destinations import check_destination, translate_write_errors
from nvs.project.runs import BaseConfig, BaseRun
from nvs.training.budget import Budget, Elapsed
from nvs.training.checkpoints import locked, save_checkpoint
from nvs.training.launch import describe_hardware, launched
from nvs.training.loop import Diverged, LoopResult, train_run
from nvs.training.options import TrainOptions, checked_settings, fit_size_to_budget
from nvs.training.state import TrainingState, pop_elapsed
from nvs.training.weights import Weights, read_weights, write_weights

_DEFAULT_SECONDS = 3600.0
_KERNELS = FeedForwardMethod.traits.kernels

# This takes the names of the scenes, the run's seed, and the longest side that their photos may have.
OpenScenes = Callable[[Sequence[str], int, int], SceneSupply]


@dataclass(frozen=True)
class PretrainOptions(TrainOptions):
    start_option: ClassVar[str] = "--weights FILE"


@dataclass(frozen=True)
class PretrainConfig(BaseConfig):
    scenes: list[str]  # absolute paths, and the names of generators


@dataclass(frozen=True)
class PretrainResult(LoopResult):
    weights: Path
    folder: Path  # of the run's config.json, log.jsonl and checkpoints


@dataclass(frozen=True)
class _Run(BaseRun):
    output: Path
    name: str
    config: PretrainConfig

    resume_command: ClassVar[str] = "nvs pretrain --resume -o FILE"

    @property
    def folder(self) -> Path:
        return _folder_of(self.output)

    @property
    def last_good_weights(self) -> Path:
        """Only a run that has diverged has this file."""
        return self.folder / "last-good.safetensors"

    @property
    def method(self) -> FeedForwardMethod:
        return _feed_forward(self.config.method, self.config.settings)


@dataclass(frozen=True)
class Pretraining:
    output: Path
    open_scenes: OpenScenes
    rank_module: str  # the program of the other ranks, which calls `join`

    def start(self, scenes: list[str], options: PretrainOptions, force: bool) -> PretrainResult:
        weights = None if options.weights is None else read_weights(Path(options.weights), options.method)
        method = _feed_forward(options.method) if weights is None else weights.method
        values = checked_settings(method, options, weights.path.name if weights else None)
        budget, seed = options.budget, options.seed or 0
        with launched((self.rank_module, self.output), options.device, options.gpus, _KERNELS) as (comm, device):
            if not comm.is_main:
                return self.join(comm, device)
            self._check_output(weights, force)
            if weights is None:
                method, budget = fit_size_to_budget(method, options.size, budget, device)
            method, budget = method.updated(values), budget or Budget(None, _DEFAULT_SECONDS)
            supply = self.open_scenes(scenes, seed, method.max_size)
            with progress.task("Preparing the model"):
                trainer = method.start_pretraining(supply, device, seed, weights.tensors if weights else None)
            config = PretrainConfig(
                *(method.name, asdict(method), budget.steps, budget.seconds, seed, scenes),
                batch=options.batch,
                weights=weights.path.name if weights else None,
            )
            run = _Run(self.output, self.output.name, config)
            with translate_write_errors(run.folder):
                run.folder.mkdir(parents=True, exist_ok=True)
            with locked(run):
                for path in (run.state_path, run.model_path, run.log_path):
                    path.unlink(missing_ok=True)
                write_json(run.config_path, asdict(config))
                progress.note(f"Pretraining {method.name} for {budget}, {describe_hardware(device, comm)}.")
                return self._train(run, TrainingState(trainer, Elapsed()), comm)

    def resume(self, options: PretrainOptions) -> PretrainResult:
        run = self._open()
        with launched((self.rank_module, self.output), options.device, options.gpus, _KERNELS) as (comm, device):
            if not comm.is_main:
                return self.join(comm, device)
            with locked(run):
                if (
                    run.finished
                    and self.output.exists()
                    and self.output.stat().st_mtime >= run.model_path.stat().st_mtime
                ):
                    raise NvsError(f"The run for {self.output} has finished. To train it further, use --weights.")
                progress.note(f"Resuming a run of {Budget.of(run)}, {describe_hardware(device, comm)}.")
                return self._train(run, self._saved_state(run, device), comm)

    def join(self, comm: Communicator, device: torch.device) -> PretrainResult:
        """On a rank other than the main one, wait for the run's checkpoint, and train from that."""
        comm.barrier()
        run = self._open()
        return self._result(train_run(run, self._saved_state(run, device), comm)[0])

    def _train(self, run: _Run, state: TrainingState, comm: Communicator) -> PretrainResult:
        save_checkpoint(run, state)  # Other ranks start from it, and so does a run that is killed early.
        comm.barrier()
        try:
            result, _ = train_run(run, state, comm)
        except Diverged as error:
            # Resuming would diverge again, and the run's model lacks the settings that --weights needs.
            with translate_write_errors(run.last_good_weights):
                write_weights(Weights(run.last_good_weights, run.method, load_file(run.model_path)))
            raise Diverged(f"{error} To start from that model, give --weights {run.last_good_weights}.") from error
        tensors = {name: values.cpu().contiguous() for name, values in state.model_tensors().items()}
        with translate_write_errors(self.output):
            write_weights(Weights(self.output, run.method, tensors))
        return self._result(result)

    def _result(self, loop: LoopResult) -> PretrainResult:
        return PretrainResult(**vars(loop), weights=self.output, folder=_folder_of(self.output))

    def _check_output(self, start: Weights | None, force: bool) -> None:
        """Weights take hours to make, so even nvs's own are replaced only by force."""
        check_destination(None, self.output, is_folder=False)
        check_destination(None, folder := _folder_of(self.output), is_folder=True)
        if start is not None and self.output.exists() and start.path.samefile(self.output):
            raise NvsError(f"{self.output} is an input of this command, and is never replaced. Choose another -o.")
        if not force and ((self.output.exists() and self.output.stat().st_size) or any(folder.glob("[!.]*"))):
            raise NvsError(
                f"{self.output if self.output.exists() else folder} exists already. Choose another -o, go on with an "
                "unfinished run by --resume, or replace it with --force."
            )

    def _open(self) -> _Run:
        if not (path := _folder_of(self.output) / "config.json").is_file():
            raise NvsError(f"There is no run for {self.output}: {path} is missing. All machines must share its folder.")
        try:
            return _Run(self.output, self.output.name, dataclass_from_json(PretrainConfig, read_json(path)))
        except TypeError as error:
            raise NvsError(f"{path} is damaged: {error}. Restore it, or start again with --force.") from error

    def _saved_state(self, run: _Run, device: torch.device) -> TrainingState:
        """Go on from the checkpoint, or else from the model alone with a fresh optimizer."""
        if (saved := run.saved_progress) is None:
            raise NvsError(f"The run in {run.folder} stopped before it had saved anything. Start it again.")
        method, has_state = run.method, run.state_path.exists()
        supply = self.open_scenes(run.config.scenes, run.config.seed, method.max_size)
        path = run.state_path if has_state else run.model_path
        with reading_tensors(path, method, device, "start again with --force") as tensors:
            seconds = (run.config.seconds or 0) if saved.finished else saved.seconds
            elapsed = pop_elapsed(tensors) if has_state else Elapsed(saved.steps, seconds)
            return TrainingState(method.start_pretraining(supply, device, run.config.seed, tensors), elapsed)


def _folder_of(output: Path) -> Path:
    return output.parent / f"{output.name}.run"


def _feed_forward(name: str | None, settings: dict | None = None) -> FeedForwardMethod:
    if name in METHODS and isinstance(method := make_method(name, settings), FeedForwardMethod):
        return method
    names = ", ".join(each for each, kind in METHODS.items() if issubclass(kind, FeedForwardMethod))
    raise NvsError(f"Only a feed-forward method can be pretrained. Give --method one of: {names}.")
