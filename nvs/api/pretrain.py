"""`nvs.pretrain` trains a feed-forward method on many scenes.

`nvs pretrain --gpus` also runs this module as the program of each rank other than the main one.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nvs.arguments import check_choice, coerce_arguments
from nvs.errors import NvsError, translate_oom
from nvs.models.feed_forward.scenes import SceneSupply
from nvs.synthetic.procedural.objects import generated_objects
from nvs.synthetic.procedural.supply import generated_scenes
from nvs.training.launch import serve_as_rank
from nvs.training.pretraining import Pretraining, PretrainOptions, PretrainResult
from nvs.training.stored_scenes import stored_scenes

_GENERATED = "generated:"
# Each makes an endless supply of scenes from the run's seed.
GENERATORS: dict[str, Callable[[int], SceneSupply]] = {
    "generated:scenes": generated_scenes,
    "generated:objects": generated_objects,
}


@translate_oom("pretrain a smaller model (--size small) or on smaller pictures (--set max_size=N)")
@coerce_arguments()
def pretrain(
    scenes: Sequence[str] | None = None,
    *,
    output: str | Path,
    method: str | None = None,
    size: str | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    resume: bool = False,
    weights: str | Path | None = None,
    seed: int | None = None,
    settings: Mapping[str, object] | None = None,
    gpus: int | None = None,
    batch: int | None = None,
    force: bool = False,
    device: str = "auto",
) -> PretrainResult:
    """Train a feed-forward method on many scenes, and write its weights for `nvs.train`.

    scenes    Projects, folders of projects, RealEstate10K or CO3D; or "generated:scenes" or "generated:objects", which
              never end. Each generator gives an equal share of the examples, and so do all stored scenes together.
    output    The file of weights. The run's log and checkpoints go in the folder OUTPUT.run.
    method    A feed-forward method of `nvs.methods()`. With `weights`, it is theirs.
    time, steps
              The budget, as for `nvs.train`; by default an hour, or with size="paper" the paper's steps.
    resume    Spend what is left of the budget of the run that writes `output`.
    weights   Start from these earlier weights, with their settings.
    force     Replace `output` and its run, if they exist.

    `size`, `seed`, `settings`, `gpus`, `batch` and `device` are as for `nvs.train`. Ctrl-C, SIGTERM or SIGHUP ends
    training after the current step, writes the weights as they are, and returns a result that is not `finished`.
    """
    options = PretrainOptions(
        method, size, time, steps, None, resume, weights=weights, seed=seed, settings=settings, gpus=gpus, batch=batch,
        device=device,
    )  # fmt: skip
    if resume:
        if scenes or force:
            raise NvsError(f"--resume keeps a run's own scenes, so leave out {'SCENES' if scenes else '--force'}.")
        return _session(Path(output)).resume(options)
    if not scenes:
        raise NvsError(f"Name the scenes to train on: projects, datasets, or {' or '.join(GENERATORS)}.")
    names = [name if name.startswith(_GENERATED) else str(Path(name).absolute()) for name in scenes]
    return _session(Path(output)).start(list(dict.fromkeys(names)), options, force)


def _session(output: Path) -> Pretraining:
    return Pretraining(output, _open_scenes, "nvs.api.pretrain")


def _open_scenes(names: Sequence[str], seed: int, max_size: int) -> SceneSupply:
    """The generators and the stored scenes take turns."""
    supplies, stored = [], [Path(name) for name in names if not name.startswith(_GENERATED)]
    for name in (name for name in names if name.startswith(_GENERATED)):
        check_choice("SCENES", name, GENERATORS)
        supplies.append(GENERATORS[name](seed))
    supplies += [stored_scenes(stored, seed, max_size)] if stored else []
    return lambda number: supplies[number % len(supplies)](number // len(supplies))


if __name__ == "__main__":
    serve_as_rank(lambda output, comm, device: _session(output).join(comm, device))
