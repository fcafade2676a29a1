"""This module writes one .html file that shows a scene offline: page.html, with page.js and a .spz embedded in it."""

import base64
import hashlib
import html
import io
import json
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from nvs.formats.files import atomic_write
from nvs.formats.splats.arrays import SplatArrays
from nvs.formats.splats.io import fitting_scale
from nvs.formats.splats.metadata import RenderSetup, SplatMetadata
from nvs.formats.splats.spz import write_spz
from nvs.geometry.poses import transform_poses


def write_page(
    path: Path, splats: SplatArrays, setup: RenderSetup, title: str, *, distance: float, variance: float
) -> None:
    """Write splats in the project frame. They are drawn anti-aliased, with a 2D filter of `variance` square pixels.

    The page opens at the setup's first camera, and turns about a point `distance` ahead of it.
    """
    packed, lens = io.BytesIO(), setup.cameras[0]
    scale = fitting_scale(splats, ".html")  # the cameras grow with the scene, so the picture stays the same
    poses = [transform_poses(np.diag([scale, scale, scale, 1]), camera.pose) for camera in setup.cameras]
    write_spz(packed, splats.scaled(scale).with_all_terms(), SplatMetadata(antialiased=True))
    scene = {
        "poses": [pose[:3].T.tolist() for pose in poses],
        "lens": {"width": lens.width, "height": lens.height, "focal": lens.fy},
        "background": setup.background,
        "near": scale * setup.near,
        "distance": scale * distance,
        "variance": variance,
    }
    template, script = (
        files("nvs.formats.splats").joinpath(name).read_text("utf-8") for name in ("page.html", "page.js")
    )
    page = Template(template).substitute(
        title=html.escape(title),
        scene=json.dumps(scene),  # numbers only
        splats=base64.b64encode(packed.getvalue()).decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_write(path) as temporary:
        temporary.write_bytes(page.encode())
