"""Captures as people bring them, through the four commands with their defaults."""

import json

import numpy as np
from PIL import ExifTags, Image
from scipy.spatial.distance import pdist

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import nvs

_EARTH_RADIUS = 6_371_000


def own_capture(bench, folder, *, source, least_posed, gps=False):
    common = ("-p", folder / "project", "--device", bench.device)
    processed = nvs("process", bench.data / source, "-p", folder / "project")
    later = [nvs(*command, *common) for command in (["train"], ["render", "--path", "orbit"], ["export-mesh"])]
    posed, given = processed.result["views"], processed.result["views"] + len(processed.result["left_out"])
    figures = [Figure("posed, %", 100 * posed / given, at_least=least_posed, note=f"{posed} of {given}")]
    if gps:
        figures.append(Figure("spacing against GPS, % off", _spacing_error(folder, bench.data / source), at_most=5))
    return [
        *figures,
        Figure("nvs process, s", processed.seconds),
        Figure("all four commands, s", sum(each.seconds for each in (processed, *later))),
        Figure("PSNR on the training photos, dB", later[0].result["training_psnr"]),
    ]


def _spacing_error(folder, photos):
    """The median, over all pairs of cameras."""
    ours, theirs = [], []
    for frame in json.loads((folder / "project/transforms.json").read_text())["frames"]:
        with Image.open(photos / frame["file_path"].removeprefix("images/")) as image:
            tags = image.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        north, east = (np.radians(np.array(tags[key], float) @ (1, 1 / 60, 1 / 3600)) for key in (2, 4))
        direction = np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)
        ours.append(np.array(frame["transform_matrix"])[:3, 3])
        theirs.append((_EARTH_RADIUS + float(tags[6])) * np.array(direction))
    return 100 * float(np.median(np.abs(pdist(ours) / pdist(theirs) - 1)))
