"""`warp` on textured cards whose depth is known."""

import numpy as np
import torch

from nvs.models.base import Viewpoint
from nvs.models.image_based.depth_image_warping import NUM_SOURCE_VIEWS, WarpModel
from nvs.models.image_based.rig import CameraRig
from tests.support.scenes import cards, facing_cameras


def exact_warp(scene, cameras, device="cpu"):
    images = [torch.from_numpy(np.rint(255 * scene.picture(each)).astype(np.uint8)) for each in cameras]
    inv_depth = [torch.from_numpy(1 / scene.surface(each).depth).to(device) for each in cameras]
    rig = CameraRig(cameras, 4.0, (0.5, 0.5, 0.5), has_alpha=False)
    return WarpModel(rig, [each.permute(2, 0, 1).contiguous().to(device) for each in images], inv_depth)


def warp_against_cross_fade(width, views, device="cpu"):
    """From 12 photos to so many other `views`: the mean PSNR of both on the covered pixels, and the share of holes."""
    scene, cameras = cards(1.5 / width), facing_cameras(12 + views, width)
    model, rows = exact_warp(scene, cameras[views:], "cpu" if device == "auto" else device), []
    for camera in cameras[:views]:
        truth, drawn = scene.picture(camera)[..., :3].transpose(2, 0, 1), model.render(Viewpoint(camera))
        faded = sum(
            weight * model.images[index][:3] / 255 for index, weight in model.rig.nearest(camera, NUM_SOURCE_VIEWS)
        )
        covered = ~drawn.holes.cpu().numpy()
        errors = ((each.cpu().numpy() - truth)[:, covered] for each in (drawn.color, faded))
        rows.append([*(-10 * np.log10(np.mean(each**2)) for each in errors), 1 - covered.mean()])
    return np.mean(rows, 0).tolist()
