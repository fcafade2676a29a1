"""Filling COLMAP's database: each picture's features, and the matches between pictures."""

from itertools import groupby
from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.pairs import choose_pairs
from nvs.capture.sfm.job import PANORAMA_GAIN, PICTURES, Effort, JobPicture, batches
from nvs.resources import threads_within_memory

# Richer models often fail to start, so they come only at the end.
_FIRST_MODELS = {
    "perspective": "SIMPLE_RADIAL",
    "fisheye": "SIMPLE_RADIAL_FISHEYE",
    "equirectangular": "EQUIRECTANGULAR",
}
_USUAL_FISHEYE = 0.42  # its focal length over its long side: about 135 degrees along that
_BYTES_A_PIXEL = 130  # of the picture that SIFT searches


def find_features(database: Path, pictures: list[JobPicture], masks: str, effort: Effort, threads: int) -> None:
    pycolmap.Database.open(database).close()
    for _, members in groupby(sorted(pictures, key=lambda each: each.group), key=lambda each: each.group):
        first, *others = members
        lens, focal = pycolmap.ImageReaderOptions(camera_model=_FIRST_MODELS[first.optics]), first.focal
        if first.optics == "fisheye" and focal is None:
            focal = _USUAL_FISHEYE * max(first.width, first.height)
        if first.optics != "equirectangular" and focal is not None:
            lens.camera_params = f"{focal},{first.width / 2},{first.height / 2},0"
        names = [each.name for each in (first, *others)]
        pycolmap.import_images(database, PICTURES, pycolmap.CameraMode.SINGLE, names, lens)

    def search(picture: JobPicture) -> tuple[int, bool]:
        """Its gain, and whether it is so small as to be searched at twice its size."""
        gain = PANORAMA_GAIN if picture.optics == "equirectangular" else 1
        return gain, max(picture.width, picture.height) < 0.7 * gain * effort.size

    def searched_pixels(picture: JobPicture) -> float:
        gain, doubled = search(picture)
        scale = 2 if doubled else min(1, gain * effort.size / max(picture.width, picture.height))
        return picture.width * picture.height * scale**2

    threads = threads_within_memory(threads, _BYTES_A_PIXEL * max(map(searched_pixels, pictures)))
    reader = pycolmap.ImageReaderOptions(mask_path=masks)
    options = pycolmap.FeatureExtractionOptions(num_threads=threads)
    options.sift.peak_threshold = effort.contrast
    for batch in batches("Finding features", pictures, 4 * options.num_threads):
        for (gain, doubled), alike in groupby(sorted(batch, key=search), key=search):
            options.max_image_size, options.sift.max_num_features = gain * effort.size, gain * effort.features
            options.sift.first_octave = -1 if doubled else 0
            names = [each.name for each in alike]
            pycolmap.extract_features(database, PICTURES, names, reader_options=reader, extraction_options=options)


def match(path: Path, pictures: list[JobPicture], effort: Effort, threads: int) -> None:
    with pycolmap.Database.open(path) as database:
        ids = [database.read_image_with_name(each.name).image_id for each in pictures]
        pairs = choose_pairs(
            len(ids),
            lambda index: np.array(database.read_descriptors(ids[index]).data).reshape(-1, 128),
            effort.partners,
        )
    options, listing = pycolmap.FeatureMatchingOptions(num_threads=threads), path.with_name("pairs.txt")
    verification = pycolmap.TwoViewGeometryOptions(filter_stationary_matches=effort.surroundings)
    verification.ransac.random_seed = 0
    for batch in batches("Matching photos", pairs, 40 * threads):
        listing.write_text("".join(f"{pictures[a].name} {pictures[b].name}\n" for a, b in batch), encoding="ascii")
        pycolmap.match_image_pairs(
            path, options, pycolmap.ImportedPairingOptions(match_list_path=listing), verification
        )
