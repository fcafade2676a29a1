"""How much of a known disturbance of the demo scene's photos a run undoes."""

from nvs.synthetic.still_life import PHOTO_COUNT, PHOTO_SIZE
from tests.benchmarks.figures import Figure
from tests.benchmarks.training import Experiment
from tests.support.disturbed import HOLDOUT, pose_errors, write_disturbed_source

_SECONDS = {"splat": 30, "field": 120}


def disturbed_poses(bench, folder, *, method):
    exact = write_disturbed_source(folder / "source", PHOTO_COUNT, PHOTO_SIZE, degrees=1.0)
    scores, run = _train(bench, folder, method, "--refine-poses")
    given = [view for view in run.project.views if view.name not in run.config.held_out]
    before, after = pose_errors(given, exact), pose_errors(run.training_views, exact)
    return [
        *(
            Figure(
                f"{what} error removed, %", 100 * (1 - new / old), at_least=75, note=f"{old:.2f} to {new:.3f} degrees"
            )
            for what, old, new in zip(("rotation", "position"), before, after, strict=True)
        ),
        Figure("held-out PSNR, dB", scores["psnr"]),
        Figure("with the view fitted, dB", scores["fitted"]["psnr"]),
    ]


def disturbed_exposures(bench, folder, *, method):
    write_disturbed_source(folder / "even/source", PHOTO_COUNT, PHOTO_SIZE)
    write_disturbed_source(folder / "source", PHOTO_COUNT, PHOTO_SIZE, stops=0.5)
    undisturbed = _train(bench, folder / "even", method, "--no-appearance")[0]["psnr"]
    scores, _ = _train(bench, folder, method, "--appearance")
    return [
        Figure("held-out PSNR, dB", scores["psnr"], at_least=undisturbed - 1),
        Figure("with the view fitted, dB", scores["fitted"]["psnr"]),
        Figure("undisturbed, dB", undisturbed),
    ]


def _train(bench, folder, method, option):
    """Train on folder/source, and return the scores and the run."""
    experiment = Experiment(bench, folder, folder / "source")
    experiment.train(method, option, "--holdout", HOLDOUT, "--time", f"{_SECONDS[method]}s")
    return experiment.score(), experiment.run
