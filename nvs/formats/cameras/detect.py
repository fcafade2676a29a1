"""Recognising the files in which other tools keep cameras, so that a message can call them by their true names."""

import re
from pathlib import Path

TRANSFORMS_DESCRIPTION = "cameras in the format of transforms.json"

_HEAD = 65_536  # bytes
# What a file holds, a pattern for the end of its path in lower case, and patterns that its head must all contain.
# The first row that fits is taken.
_SIGNS: tuple[tuple[str, str, tuple[bytes, ...]], ...] = (
    (TRANSFORMS_DESCRIPTION, r"\.json", (rb'"frames"\s*:', rb'"(file_path|transform_matrix)"')),
    ("the cameras that 3D Gaussian Splatting writes beside a model", r"\.json", (rb'"img_name"', rb'"position"')),
    ("the poses that `ns-export cameras` writes", r"\.json", (rb"\A\W*\[", rb'"file_path"', rb'"transform"')),
    ("Polycam's cameras", r"\.json", (rb'"t_00"',)),
    ("3D Scanner App's cameras", r"\.json", (rb'"cameraPoseARFrame"',)),
    ("Record3D's cameras", r"/metadata(\.json)?", (rb'"(poses|initPose|perFrameIntrinsicCoeffs)"',)),
    ("a Record3D recording", r"\.r3d", (rb"\APK",)),
    ("OpenMVG's cameras", r"\.json", (rb'"sfm_data_version"',)),
    ("Meshroom's cameras", r"\.(json|sfm)", (rb'"poseId"',)),
    ("OpenSfM's cameras", r"\.json", (rb'"projection_type"',)),
    ("SDFStudio's cameras", r"\.json", (rb'"camtoworld"',)),
    ("Nerfies' cameras", r"\.json", (rb'"orientation"', rb'"focal_length"', rb'"position"')),
    ("a camera path to render along", r"\.json", (rb'"(camera_path|keyframes)"\s*:\s*\[',)),
    ("nerfstudio's change of frame for training", r"/dataparser_transforms\.json", ()),
    (
        "another tool's cameras",
        r"\.json",
        (rb'(?i)"(poses?|c2w|w2c|cam2world|(ex|in)trinsics?\w*|cameras)"\s*:\s*[\[{]',),
    ),
    ("Metashape's cameras", r"\.xml", (rb"<document", rb"<(sensor|camera)s?\b")),
    ("cameras in the BlocksExchange format", r"\.xml", (rb"<BlocksExchange",)),
    ("RealityCapture's cameras", r"\.xmp", (rb"xcr:",)),
    ("RealityCapture's cameras", r"\.csv", (rb"#name\W+x\W+y\W+(alt|z)\W",)),
    ("Stray Scanner's cameras", r"/(odometry|camera_matrix)\.csv", ()),
    ("Bundler's cameras", r"\.out", (rb"# Bundle file",)),
    ("MVSNet's cameras", r"_cam\.txt", (rb"extrinsic",)),
    ("VisualSFM's cameras", r"\.nvm", ()),
    ("an OpenMVS scene", r"\.mvs", ()),
    ("a Metashape project", r"\.(psx|psz)", ()),
    ("a RealityCapture project", r"\.(rcproj|rsproj)", ()),
    ("a MeshLab project", r"\.mlp", ()),
    ("a drone's GPS track", r"\.srt", (rb"(?i)latitude|GPS ?\(",)),
    ("ground control points or camera positions", r"/(gcp_list|geo)\.txt|\.mrk", ()),
    (
        "another tool's cameras",
        r"(\b|_)(poses?|cam(era)?s?|(ex|in)trinsics?|traj(ectory)?|groundtruth|calib(ration)?|sfm)"
        r"([-_.][^/]*|/[^/]*)?\.(txt|csv|log|ya?ml|xml|npy|npz|pkl)|\.camera",
        (),
    ),
)
_ROWS = [(what, re.compile(f"(?:{ending})$"), marks) for what, ending, marks in _SIGNS]


def identify_cameras(folder: Path, name: str) -> str | None:
    """What the file `name` below `folder` holds, as a noun phrase, if that is cameras. At most its head is read."""
    head = None
    for what, ending, marks in _ROWS:
        if ending.search(f"/{name.lower()}"):
            if marks and head is None:
                head = _head(folder / name)
            if all(re.search(mark, head or b"") for mark in marks):
                return what
    return None


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_HEAD)
    except OSError:
        return b""
