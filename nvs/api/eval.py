"""`nvs.eval` scores a run's renders against the photos."""

from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from nvs import progress
from nvs.arguments import coerce_arguments
from nvs.errors import NvsError
from nvs.evaluation.fid import DEFAULT_INCEPTION, MIN_FID_VIEWS, Fid
from nvs.evaluation.lpips import DEFAULT_WEIGHTS, Lpips
from nvs.evaluation.protocol import ViewScore, as_photographed, score_fitted_views, score_views
from nvs.evaluation.report import (
    FINGERPRINT,
    are_unrecorded_originals,
    comparison_image,
    fingerprint,
    score_files,
    write_curves,
)
from nvs.formats.files import write_json
from nvs.formats.images.png import write_png
from nvs.models.base import HoleCounter
from nvs.models.load import load_run
from nvs.project.destinations import claim_outputs, staged


@dataclass(frozen=True)
class FittedScores:
    """Each view's pose and exposure were fitted to its own photo, so these cannot be compared with plain scores."""

    psnr: float
    ssim: float
    per_view: list[ViewScore]


@dataclass(frozen=True)
class EvalResult:
    run: str
    finished: bool  # if not, the scores are of a checkpoint
    split: str  # "test", or "train" if the run held nothing out
    right_half: bool  # whether only that half of each view is scored
    psnr: float  # dB; this and ssim are means over the views
    ssim: float
    lpips: float | None  # the mean too, if it was asked for; lower is better
    foreground_psnr: float | None  # the mean over the views whose photos have alpha, of the object's pixels alone
    fid: float | None  # of all the views together, if it was asked for; lower is better
    holes: float | None  # the share of a picture that the model has nothing for, if it can tell
    views: int
    per_view: list[ViewScore]
    fitted: FittedScores | None  # only for a run with corrected poses or appearance
    metrics: Path
    comparison: Path  # the side-by-side picture
    curves: Path  # loss and PSNR during training


@coerce_arguments()
def eval(
    *,
    project: str | Path | None = None,
    run: str | None = None,
    device: str = "auto",
    right_half: bool = False,
    lpips: bool = False,
    lpips_weights: str | Path | None = None,
    fid: bool = False,
    fid_weights: str | Path | None = None,
    force: bool = False,
) -> EvalResult:
    """Score a run on its held-out views, or on its training views if it has none, and store the scores with it.

    With `right_half`, only that half of each counts. So it is always for the held-out views of nerf-w, and of splats
    that found changing light, since their appearances are fitted to their left halves.
    `lpips` adds that measure, and needs the extra of the same name. `lpips_weights`, which implies it, is VGG16's name
    on the model hub or a folder with its model.safetensors; by default timm/vgg16.tv_in1k, downloaded once.
    `fid` adds the Fréchet inception distance, which needs 50 views and the extra of the same name. `fid_weights`, which
    implies it, is Inception-v3's name on the hub or a folder; by default timm/inception_v3.tv_in1k, downloaded once.
    `force` replaces score files that nvs did not write, or that have been changed since.
    """
    opened, model = load_run(project, run, device)
    metrics, comparison, curves = files = score_files(opened)
    outputs = claim_outputs(opened.project, files, force=force or are_unrecorded_originals(opened), otherwise="")
    finished, scored = opened.finished, fingerprint(opened)
    if opened.model_was_replaced:  # training saved again just after the model was opened, so those two are of another
        finished, scored = False, ""
    if not opened.matches_images:
        progress.note(f"The project's pictures or masks have changed since '{opened.name}' was trained.")
    network = Lpips(lpips_weights or DEFAULT_WEIGHTS, model.device) if lpips or lpips_weights else None
    split, views = ("test", opened.held_out_views) if opened.held_out_views else ("train", opened.training_views)
    if split == "train":
        progress.note(
            "This run held no photos out, so these scores are for photos that it was trained on, and flatter it."
            + " To measure new views, train with --holdout 8." * opened.project.has_poses
        )
    fits_left_half = split == "test" and (model.appearances is not None or opened.corrections.fits_light)
    if fits_left_half:
        progress.note(
            "This run models changing light. So each held-out photo's appearance is fitted to its left half, and only "
            "the right half is scored. To compare another run with it, score that with --right-half."
        )
    half = "right" if right_half or fits_left_half else None
    inception = None
    if fid or fid_weights:
        _check_enough_for_fid(len(views))
        inception = Fid(fid_weights or DEFAULT_INCEPTION, model.device)
    model_for, holes = as_photographed(opened, model), HoleCounter()
    scores, fitted = score_views(lambda view: holes.watching(model_for(view)), views, network, half, inception), None
    if inception:  # Views with all-black masks have dropped out.
        _check_enough_for_fid(len(scores))
    if opened.corrections:
        fitted_scores = score_fitted_views(model_for, views, scores, opened.project.has_alpha, half)
        fitted = FittedScores(*_means(fitted_scores), fitted_scores)
    optional = _known_mean([each.lpips for each in scores]), _known_mean([each.foreground_psnr for each in scores])
    means = *_means(scores), *optional, inception.distance if inception else None, holes.mean
    result = EvalResult(opened.name, finished, split, bool(half), *means, len(scores), scores, fitted, *files)
    # The file holds no paths or folder names, because a project can be moved.
    figures = {key: value for key, value in asdict(result).items() if key != "run" and not isinstance(value, Path)}
    with staged(outputs) as folder:
        write_json(folder / metrics.name, figures | {FINGERPRINT: scored})
        write_png(folder / comparison.name, comparison_image(model_for, views, scores, half), "nvs comparison")
        write_curves(folder / curves.name, [opened])
    return result


def _check_enough_for_fid(views: int) -> None:
    if views < MIN_FID_VIEWS:
        raise NvsError(
            f"FID compares distributions, so it needs at least {MIN_FID_VIEWS} views to score, and this run has "
            f"{views}. Hold more photos out, or use --lpips in its place."
        )


def _known_mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _means(scores: list[ViewScore]) -> tuple[float, float]:
    return fmean(score.psnr for score in scores), fmean(score.ssim for score in scores)
