"""Generated captures for the methods that need something special: clutter, motion, no poses, or exact depth."""

import json

import cv2
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.poses import rigid
from nvs.synthetic import materials
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid, Cylinder, Sphere


def write_source(folder, cameras, pictures, times=None, tested=()):
    """A transforms.json. `pictures` are [H, W, 3 or 4] from 0 to 1, times alpha; the indices `tested` are held out."""
    folder.mkdir(parents=True)
    frames = []
    for index, (camera, picture) in enumerate(zip(cameras, pictures, strict=True)):
        if picture.shape[2] == 4:
            picture = np.dstack([picture[..., :3] / picture[..., 3:].clip(1e-6), picture[..., 3]])
        Image.fromarray(np.rint(255 * picture.clip(0, 1)).astype(np.uint8)).save(folder / f"{index:03}.png")
        frames.append({"file_path": f"{index:03}.png", "transform_matrix": camera.pose.tolist()})
        frames[-1] |= {} if times is None else {"time": float(times[index])}
    content = {"w": camera.width, "h": camera.height, "fl_x": camera.fx, "frames": frames}
    if len(tested):
        content["test_filenames"] = [frames[index]["file_path"] for index in tested]
        content["train_filenames"] = [each["file_path"] for n, each in enumerate(frames) if n not in tested]
    (folder / "transforms.json").write_text(json.dumps(content))
    return folder


def paste_occluders(folder, clean_every=8):
    """Three striped ovals on each photo but every `clean_every`th. Returns the share of those photos that they hide."""
    random, shares = np.random.default_rng(0), []
    for path in [path for index, path in enumerate(sorted(folder.glob("*.png"))) if index % clean_every]:
        photo = np.array(Image.open(path))
        height, width = photo.shape[:2]
        hidden = np.zeros((height, width), bool)
        for _ in range(3):
            oval = np.zeros((height, width), np.uint8)
            box = random.uniform(0.1, 0.9, 2) * (width, height), random.uniform(0.15, 0.3, 2) * width
            cv2.ellipse(oval, (*map(tuple, box), random.uniform(0, 180)), 1, -1)
            stripes = (np.indices((height, width)).T @ random.normal(0, 20 / width, 2)).T.astype(int) % 2
            photo[oval > 0, :3] = random.integers(256, size=(2, 3))[stripes[oval > 0]]
            hidden |= oval > 0
        Image.fromarray(photo).save(path)
        shares.append(hidden.mean())
    return float(np.mean(shares))


def write_moving(folder, side=160, counts=(120, 12)):
    """On a plate, a globe swings and bounces while a block slides and turns. Each photo has a time of its own."""
    texel = 1.5 / side
    plate = SyntheticScene([Solid(Cylinder((0, 0, -0.45), (0.8, 0.8, 0.05)), materials.terrazzo, texel)])
    globe = SyntheticScene([Solid(Sphere((0, 0, 0), (0.3, 0.3, 0.3)), materials.globe, texel)])
    block = SyntheticScene(
        [Solid(Cuboid((0, 0, 0), (0.26, 0.18, 0.22)), materials.marbled(0x4E1220, 0x9E2B33, 0xEBC07A), texel)]
    )

    def picture(camera, time):
        swing = -0.35, 0.35 * np.sin(2 * np.pi * time), -0.05 + 0.45 * np.sin(np.pi * time) ** 2
        turn = Rotation.from_euler("z", 60 * time, degrees=True).as_matrix()
        places = np.eye(4), rigid(np.eye(3), np.array(swing)), rigid(turn, np.array([0.4, 0.6 * time - 0.3, -0.17]))
        fine = [camera.scaled(2).at(np.linalg.solve(place, camera.pose)) for place in places]
        layers = np.array([body.picture(each, 1) for body, each in zip((plate, globe, block), fine, strict=True)])
        depths = np.array([body.surface(each).depth for body, each in zip((plate, globe, block), fine, strict=True)])
        nearest = np.where(depths > 0, depths, np.inf).argmin(0)
        return np.take_along_axis(layers, nearest[None, ..., None], 0).reshape(side, 2, side, 2, 4).mean((1, 3))

    times = np.concatenate([np.linspace(0, 1, counts[0]), (np.arange(counts[1]) + 0.5) / counts[1]])
    turns, heights = 2.39996 * np.arange(len(times)), np.random.default_rng(0).uniform(0.2, 0.8, len(times))
    places = np.column_stack([np.cos(turns), np.sin(turns), heights / np.sqrt(1 - heights**2)])
    poses = [look_at(3.5 * place / np.linalg.norm(place), np.zeros(3)) for place in places]
    cameras = [Camera(side, side, 1.9 * side, 1.9 * side, side / 2, side / 2, pose) for pose in poses]
    return write_source(folder, cameras, map(picture, cameras, times), times, range(counts[0], len(times)))


def cards(texel=0.006):
    """Textured cards at several depths before a wall, for cameras near the origin that face +Y."""
    paper = materials.marbled(0x0E3440, 0x1E7078, 0xD8E6C8)
    layout = (
        ((-0.55, 2.0, -0.25), (0.35, 0.3), 0, materials.globe),
        ((0.55, 2.5, 0.3), (0.4, 0.4), 20, materials.wood),
        ((-0.5, 3.1, 0.55), (0.55, 0.4), -15, materials.porcelain),
        ((0.6, 3.4, -0.6), (0.7, 0.45), 0, paper),
    )
    solids = [
        Solid(Cuboid(at, (x, 0.002, z), turn), _enlarged(paint, 2.5), texel) for at, (x, z), turn, paint in layout
    ]
    wall = Cuboid((0, 5, 0), (5, 0.01, 4))
    return SyntheticScene([*solids, Solid(wall, _enlarged(materials.terrazzo, 6), 3 * texel)])


def _enlarged(paint, factor):
    return lambda points: paint(points / factor)


def facing_cameras(count, width, seed=0):
    """As a hand would hold them: scattered across a plane, and each turned by a few degrees."""
    random, height = np.random.default_rng(seed), 3 * width // 4
    places = random.uniform(-1, 1, (count, 3)) * (0.45, 0.1, 0.3)
    turns = Rotation.from_rotvec(random.normal(0, 2, (count, 3)), degrees=True).as_matrix()
    poses = [
        look_at(place, np.array([0, 6.0, 0])) @ rigid(turn, np.zeros(3))
        for place, turn in zip(places, turns, strict=True)
    ]
    return [Camera(width, height, width, width, width / 2, height / 2, pose) for pose in poses]


def write_cards(folder, count=20, width=160, seed=0):
    """Returns the cameras."""
    scene, cameras = cards(1.5 / width), facing_cameras(count, width, seed)
    write_source(folder, cameras, (scene.picture(camera)[..., :3] for camera in cameras))
    return cameras
