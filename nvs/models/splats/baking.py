"""Making anti-aliased splats look right in viewers that know nothing of anti-aliasing.

Such a viewer widens every splat by 0.3 square pixels and keeps its opacity, so splats that are thinner than a pixel
come out too strong. Baking fades those by what anti-aliasing would take from them at the photos' distance. The amount
follows from what the file holds, so nvs can undo it on reading.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from nvs.formats.splats.notes import Setting
from nvs.formats.splats.values import Splats, logits

# Square pixels. More suits a viewer at the photos' size and less one that is zoomed in; this gains at both.
BAKED_VARIANCE = 0.15

_LEAST_KEPT = 0.25  # of the opacity: a close look may find even the thinnest splat


def baked(splats: Splats, setting: Setting) -> Splats:
    """The splats are in the project frame."""
    return _faded(splats, setting, 1)


def unbaked(splats: Splats, setting: Setting) -> Splats:
    return _faded(splats, setting, -1)


def _faded(splats: Splats, setting: Setting, power: int) -> Splats:
    if not setting.baked_variance:
        return splats
    distances = KDTree([camera.position for camera in setting.cameras]).query(splats.positions)[0]
    blur = setting.baked_variance * (distances[:, None] / setting.cameras[0].fy) ** 2  # [N, 1]
    # The two longest axes: most splats are flat, and matter most when seen face on.
    variances = np.exp(2 * np.sort(splats.log_scales.astype(np.float64).clip(min=-40), axis=1)[:, 1:])
    kept = np.sqrt((variances / (variances + blur)).prod(1)).clip(min=_LEAST_KEPT)
    return replace(splats, opacity_logits=logits(splats.opacities * kept**power))
