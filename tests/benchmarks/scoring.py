"""Score images and poses against ground truth. To be independent, this module imports nothing from nvs."""

import json
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

_EARTH_RADIUS = 6_371_000


def read_image(path):
    """Return [H, W, 3] from 0 to 1, composited on white."""
    rgba = np.array(Image.open(path).convert("RGBA")) / 255
    return 1 + (rgba[..., :3] - 1) * rgba[..., 3:]


def psnr(a, b):
    return float(-10 * np.log10(max(np.mean((a - b) ** 2), 1e-10)))


def mean_psnr(renders, scene):
    """Compare each PNG under `renders` with the photo under `scene` whose path ends the same way."""
    photos, scores = [path for path in scene.rglob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg")], []
    for render in renders.rglob("*.png"):
        (photo,) = (path for path in photos if path.with_suffix(".png").match(render.relative_to(renders).as_posix()))
        scores.append(psnr(read_image(render), read_image(photo)))
    return float(np.mean(scores))


def read_poses(path):
    """Return OpenGL camera-to-world matrices [3, 4] by file stem, from a transforms.json or Strecha's .camera files."""
    if path.is_dir():
        tables = {file.name.partition(".")[0]: np.loadtxt(file, max_rows=8) for file in path.glob("*.camera")}
        return {stem: np.c_[table[4:7] @ np.diag([1, -1, -1]), table[7]] for stem, table in tables.items()}
    frames = json.loads(path.read_text())["frames"]
    return {Path(frame["file_path"]).stem: np.array(frame["transform_matrix"])[:3] for frame in frames}


def _paired(poses, truth):
    stems = sorted(poses.keys() & truth.keys())
    return np.array([poses[stem] for stem in stems]), np.array([truth[stem] for stem in stems])


def _align(points, targets, inliers=slice(None)):
    """Fit a similarity by least squares on the inliers, and return its rotation and all residuals [N]."""
    points, targets = points - points[inliers].mean(0), targets - targets[inliers].mean(0)
    rotation = Rotation.align_vectors(targets[inliers], points[inliers])[0]
    points = rotation.apply(points)
    scale = np.sum((points * targets)[inliers]) / np.sum(points[inliers] ** 2)
    return rotation, np.linalg.norm(scale * points - targets, axis=1)


def pose_errors(poses, truth):
    """Return position errors [N] in percent of the cameras' RMS radius, and rotation errors [N] in degrees."""
    ours, exact = _paired(poses, truth)
    rotation, residuals = _align(ours[..., 3], exact[..., 3])
    turns = Rotation.from_matrix(exact[..., :3]).inv() * rotation * Rotation.from_matrix(ours[..., :3])
    return 100 * residuals / np.sqrt(exact[..., 3].var(0).sum()), np.degrees(turns.magnitude())


def read_gps(photos):
    """Return each JPEG's GPS fix [3] in metres from the Earth's centre, by file stem. Hemispheres are ignored."""
    fixes = {}
    for path in photos.glob("*.[jJ][pP][gG]"):
        with Image.open(path) as image:
            tags = image.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        north, east = (np.radians(np.array(tags[key], float) @ (1, 1 / 60, 1 / 3600)) for key in (2, 4))
        direction = np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)
        fixes[path.stem] = (_EARTH_RADIUS + float(tags[6])) * np.array(direction)
    return fixes


def gps_distances(poses, fixes):
    """Return each camera's distance [N] from its fix. Trimmed least squares keeps outliers from bending the fit."""
    ours, fixes = _paired(poses, fixes)
    residuals = np.linalg.norm(ours[..., 3] - np.median(ours[..., 3], 0), axis=1)
    for _ in range(5):
        residuals = _align(ours[..., 3], fixes, residuals <= np.quantile(residuals, 0.8))[1]
    return residuals


def gps_spacing_error(poses, fixes):
    """Return the median error in percent of the distances between cameras, which tests the metric scale."""
    ours, fixes = _paired(poses, fixes)
    return 100 * float(np.median(np.abs(pdist(ours[..., 3]) / pdist(fixes) - 1)))


def rolls(poses):
    """Return each camera's roll [N] in degrees, against the mean up vector of all cameras."""
    axes = np.array(list(poses.values()))[..., :3]
    right, up, _ = (axes[..., 1].mean(0) @ axes).T
    return np.abs(np.degrees(np.arctan2(right, up)))


def jumps(poses):
    """Return the distances [N - 1] between consecutive frames, in units of the cameras' RMS radius."""
    positions = np.array([poses[stem][:, 3] for stem in sorted(poses)])
    return np.linalg.norm(np.diff(positions, axis=0), axis=1) / np.sqrt(positions.var(0).sum())
