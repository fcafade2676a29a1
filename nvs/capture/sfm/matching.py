"""Feature extraction and matching fill COLMAP's database."""

from itertools import groupby
from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.pairs import choose_pairs
from nvs.capture.sfm.job import IMAGES, PANORAMA_GAIN, Job, JobImage, batches
from nvs.resources import threads_within_memory

# Richer models often fail to start, so they come only at the end.
_INITIAL_MODELS = {
    "perspective": "SIMPLE_RADIAL",
    "fisheye": "SIMPLE_RADIAL_FISHEYE",
    "equirectangular": "EQUIRECTANGULAR",
}
_FISHEYE_FOCAL = 0.42  # its focal length over its long side: about 135 degrees along that
_BYTES_PER_PIXEL = 130  # of the image that SIFT searches


def find_features(database: Path, job: Job) -> None:
    images, preset = job.images, job.preset
    pycolmap.Database.open(database).close()
    for _, members in groupby(sorted(images, key=lambda each: each.group), key=lambda each: each.group):
        first, *others = members
        camera, focal = pycolmap.ImageReaderOptions(camera_model=_INITIAL_MODELS[first.projection]), first.focal
        if first.projection == "fisheye" and focal is None:
            focal = _FISHEYE_FOCAL * max(first.width, first.height)
        if first.projection != "equirectangular" and focal is not None:
            camera.camera_params = f"{focal},{first.width / 2},{first.height / 2},0"
        names = [each.name for each in (first, *others)]
        pycolmap.import_images(database, IMAGES, pycolmap.CameraMode.SINGLE, names, camera)

    def search(image: JobImage) -> tuple[int, bool]:
        """Return the image's gain, and whether it is so small as to be searched at twice its size."""
        gain = PANORAMA_GAIN if image.projection == "equirectangular" else 1
        return gain, max(image.width, image.height) < 0.7 * gain * preset.max_size

    def searched_pixels(image: JobImage) -> float:
        gain, doubled = search(image)
        scale = 2 if doubled else min(1, gain * preset.max_size / max(image.width, image.height))
        return image.width * image.height * scale**2

    threads = threads_within_memory(job.threads, _BYTES_PER_PIXEL * max(map(searched_pixels, images)))
    reader = pycolmap.ImageReaderOptions(mask_path=job.masks)
    options = pycolmap.FeatureExtractionOptions(num_threads=threads)
    options.sift.peak_threshold = preset.peak_threshold
    for batch in batches("Finding features", images, 4 * options.num_threads):
        for (gain, doubled), alike in groupby(sorted(batch, key=search), key=search):
            options.max_image_size, options.sift.max_num_features = gain * preset.max_size, gain * preset.max_features
            options.sift.first_octave = -1 if doubled else 0
            names = [each.name for each in alike]
            pycolmap.extract_features(database, IMAGES, names, reader_options=reader, extraction_options=options)


def match(path: Path, job: Job) -> None:
    images, preset, threads = job.images, job.preset, job.threads
    with pycolmap.Database.open(path) as database:
        ids = [database.read_image_with_name(each.name).image_id for each in images]
        pairs = choose_pairs(
            len(ids),
            lambda index: np.array(database.read_descriptors(ids[index]).data).reshape(-1, 128),
            preset.partners,
        )
    options, listing = pycolmap.FeatureMatchingOptions(num_threads=threads), path.with_name("pairs.txt")
    verification = pycolmap.TwoViewGeometryOptions(filter_stationary_matches=preset.surroundings)
    verification.ransac.random_seed = 0
    for batch in batches("Matching photos", pairs, 40 * threads):
        listing.write_text("".join(f"{images[a].name} {images[b].name}\n" for a, b in batch), encoding="ascii")
        pycolmap.match_image_pairs(
            path, options, pycolmap.ImportedPairingOptions(match_list_path=listing), verification
        )
