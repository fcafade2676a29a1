"""Small posed datasets, written here without nvs, whose pictures show a known function of each ray's direction."""

import json
import subprocess
import sys
from fractions import Fraction

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT, FOCAL = 64, 48, 60.0


def look_at(position, target=(0, 0, 0), up=(0, 0, 1)):
    back = np.subtract(position, target) / np.linalg.norm(np.subtract(position, target))
    right = np.cross(up, back) / np.linalg.norm(np.cross(up, back))
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(back, right), back, position])
    return pose


def ring(count=4):
    return [look_at((3 * np.cos(turn), 3 * np.sin(turn), 1)) for turn in np.arange(count) * 2 * np.pi / count]


def random_motion(seed):
    generator, motion = np.random.default_rng(seed), np.eye(4)
    motion[:3, :3] = Rotation.from_quat(generator.normal(size=4)).as_matrix()
    motion[:3, 3] = generator.normal(size=3) * 10
    return motion


def sky(directions):
    """The colour, 0 to 255, seen along world directions [..., 3]."""
    return 140 + 100 * np.sin(9 * directions / np.linalg.norm(directions, axis=-1, keepdims=True))


def photograph(pose, k1=0.0, size=(WIDTH, HEIGHT), centre=(WIDTH / 2, HEIGHT / 2)):
    pixels = np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), -1) + 0.5
    plane = distorted = (pixels * WIDTH / size[0] - centre) / FOCAL
    for _ in range(30):
        plane = distorted / (1 + k1 * np.sum(plane**2, -1, keepdims=True))
    rays = np.dstack([plane[..., 0], -plane[..., 1], -np.ones(plane.shape[:2])])
    return np.rint(sky(rays @ pose[:3, :3].T)).astype(np.uint8)


def sky_error(project):
    """How far the project's pictures are from what their cameras should see: the worst mean, and the worst pixel."""
    errors = []
    for view in project.views:
        directions = view.camera.directions(view.camera.pixel_centres()) @ project.source_to_project[:3, :3]
        errors.append(np.abs(view.read_unmasked() - sky(directions)))
    return max(error.mean() for error in errors), max(error.max() for error in errors)


def save(path, pixels, orientation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    Image.fromarray(pixels).save(
        path, **({} if path.suffix == ".tif" else {"quality": 98, "subsampling": 0}), **options
    )
    return path


def gps_exif(north, east, altitude):
    def sexagesimal(angle):
        return int(abs(angle)), int(abs(angle) * 60 % 60), Fraction(round(abs(angle) * 3600 % 60 * 10**6), 10**6)

    exif = Image.Exif()
    tags = {1: "NS"[bool(north < 0)], 2: sexagesimal(north), 3: "EW"[bool(east < 0)], 4: sexagesimal(east)}
    if np.isfinite(altitude):
        tags |= {5: bytes([bool(altitude < 0)]), 6: Fraction(round(abs(altitude) * 1000), 1000)}
    exif.get_ifd(0x8825).update(tags)
    return exif


def earth_coordinates(local, origin=(46.8, -92.0, 200.0)):
    """Of metres [N, 3] east, north and up, by the usual series for the length of a degree."""
    latitude = np.radians(origin[0])
    north = 111_132.92 - 559.82 * np.cos(2 * latitude) + 1.175 * np.cos(4 * latitude)
    east = 111_412.84 * np.cos(latitude) - 93.5 * np.cos(3 * latitude) + 0.118 * np.cos(5 * latitude)
    return origin + np.asarray(local)[:, [1, 0, 2]] / (north, east, 1)


def write_transforms_scene(folder, poses=None, names=None, orientation=None, size=(WIDTH, HEIGHT), **top):
    poses = ring() if poses is None else poses
    names = names or [f"images/{index}.png" for index in range(len(poses))]
    centre = top.get("cx", WIDTH / 2), top.get("cy", HEIGHT / 2)
    for name, pose in zip(names, poses, strict=True):
        save(folder / name, photograph(pose, top.get("k1", 0), size, centre), orientation)
    frames = [{"file_path": name, "transform_matrix": pose.tolist()} for name, pose in zip(names, poses, strict=True)]
    (folder / "transforms.json").write_text(
        json.dumps({"w": WIDTH, "h": HEIGHT, "fl_x": FOCAL, **top, "frames": frames})
    )
    return folder


def write_colmap_text(folder, poses, names, k1=0.0):
    folder.mkdir(parents=True)
    (folder / "cameras.txt").write_text(f"7 SIMPLE_RADIAL {WIDTH} {HEIGHT} {FOCAL} {WIDTH / 2} {HEIGHT / 2} {k1}\n")
    lines = ["# images"]
    for index, (pose, name) in enumerate(zip(poses, names, strict=True)):
        rotation = (pose[:3, :3] * (1, -1, -1)).T
        x, y, z, w = Rotation.from_matrix(rotation).as_quat()
        numbers = " ".join(map(str, (w, x, y, z, *(-rotation @ pose[:3, 3]))))
        lines += [f"{90 - index} {numbers} 7 {name}", "" if index else "1.5 2.5 -1 32.0 24.0 5"]
    (folder / "images.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "points3D.txt").write_text("9 0.1 0.2 0.3 1 2 3 0.5\n5 0 0 0 10 20 30 0.25 90 1\n")
    return folder


def llff_table(poses, size=(WIDTH, HEIGHT), focal=FOCAL):
    """Row i has the depth bounds 1 + i and 10 + i."""
    rows = []
    for index, pose in enumerate(poses):
        right, up, back, position = pose[:3].T
        rows.append([*np.column_stack([-up, right, back, position, (*size[::-1], focal)]).flat, 1 + index, 10 + index])
    return np.array(rows)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def ask_pycolmap(code, *arguments):
    """Run `code`, which sets `answer`, where pycolmap cannot harm this process."""
    program = f"import zlib, json, sys, numpy as np, pycolmap\n{code}\nprint(json.dumps(answer))"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
