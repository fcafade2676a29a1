"""`nvs.train` fits a model to a project's photos."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from pathlib import Path

from nvs.arguments import coerce_arguments
from nvs.errors import NvsError, translate_oom
from nvs.project.directory import open_project
from nvs.training import session
from nvs.training.options import TrainOptions
from nvs.training.session import TrainResult
from nvs.viewer.address import HOST, PORT, Address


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
    weights: str | Path | None = None,
    sources: int | Sequence[str] | None = None,
    holdout: int | None = None,
    seed: int | None = None,
    refine_poses: bool | None = None,
    appearance: bool | None = None,
    max_splats: int | None = None,
    settings: Mapping[str, object] | None = None,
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
    weights   A file from `nvs.pretrain`, which also gives the method. It is applied as it is, unless `time` or `steps`
              asks to tune it on this project.
    sources   Use only these photos, by name, or so many of the most varied. If none is held out, all the others are.
    holdout   Keep every Nth photo by name, starting with the first, for `eval`. A dataset's own test split wins.
    refine_poses, appearance
              Also fit a correction to each photo's pose; each photo's exposure and white balance, and vignetting.
              By default these follow the capture, or `from_run`.
    max_splats
              The cap that the number of splats grows to. By default it follows the capture, budget and free memory.
    settings  Values for the method's settings, such as {"ssim_weight": 0.1}, or text as --set takes it. They override
              `size` and `from_run`. `nvs.methods(method)` lists the keys.
    gpus      Train in this many processes, each on a GPU; with device="cpu", on the CPU. Under torchrun, leave it out
              and call this function in every process.
    batch     How many steps start from the same model, shared among the processes; by default one for each.
    view      Show the run in a browser while it trains, at `host` and `port` as for `nvs.view`. If a page is open
              when the run finishes, this returns once that is closed or left alone for ten minutes, or at Ctrl-C.

    Ctrl-C, SIGTERM or SIGHUP ends training after the current step, saves the run, and returns a result that is not
    `finished`.
    """
    arguments = locals()
    options = TrainOptions(**{each.name: arguments[each.name] for each in fields(TrainOptions)})
    viewing: AbstractContextManager[session.Observer | None] = nullcontext()
    if view:
        from nvs.viewer.live import watching  # not at the top, because training alone needs no viser

        viewing = watching(Address.checked(host, port))
    elif (host, port) != (HOST, PORT):
        raise NvsError("--host and --port are the viewer's. Add --view, or leave them out.")
    with viewing as observer:
        return (session.resume if resume else session.start)(open_project(project), options, observer)
