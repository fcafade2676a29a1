"""The side-by-side picture: photo, render and error, for the worst, the median and the best view."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nvs.evaluation.scores import ModelFor, ViewScore, read_pair
from nvs.project.views import View

_PANEL = 640  # pixels, the long side
_CAPTION = 26
_FULL_ERROR = 0.25  # the error that gets the brightest colour


def comparison_picture(
    model_for: ModelFor, views: Sequence[View], scores: Sequence[ViewScore], half: str | None
) -> np.ndarray:
    """uint8 [H, W, 3]."""
    by_name = {view.name: view for view in views}
    ranked = sorted(scores, key=lambda score: score.psnr)
    ranks = {len(ranked) // 2: "median", len(ranked) - 1: "best", 0: "worst"}
    rows = []
    for rank, label in sorted(ranks.items()):
        score = ranked[rank]
        caption = f"photo | render | error      {label}: {score.psnr:.2f} dB, SSIM {score.ssim:.3f}      {score.name}"
        view = by_name[score.name]
        rows.append(_row(*read_pair(model_for(view), view, half), caption))
    width = max(row.shape[1] for row in rows)
    return np.vstack([np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0))) for row in rows])


def _row(photo: np.ndarray, picture: np.ndarray, mask: np.ndarray, caption: str) -> np.ndarray:
    error = (np.abs(photo - picture).mean(2) / _FULL_ERROR).clip(0, 1)
    heat = cv2.applyColorMap(np.rint(255 * error).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1].copy()
    heat[~mask] = 128
    panels = [np.rint(255 * photo).astype(np.uint8), np.rint(255 * picture).astype(np.uint8), heat]
    width, height = (max(1, round(side * _PANEL / max(mask.shape))) for side in mask.shape[::-1])
    row = Image.new("RGB", (3 * width, _CAPTION + height))
    for index, panel in enumerate(panels):
        row.paste(Image.fromarray(panel).resize((width, height)), (index * width, _CAPTION))
    ImageDraw.Draw(row).text((6, 4), caption, "white", ImageFont.load_default(15))
    return np.array(row)
