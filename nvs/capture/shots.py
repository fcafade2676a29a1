"""A `Capture` is what a source holds as it passes through the pipeline, and a `Shot` is one of its images."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal, TypeVar

import numpy as np

from nvs import progress
from nvs.capture.loaders.listing import absolute
from nvs.errors import NvsError
from nvs.formats.cameras.colmap import SparseModel
from nvs.formats.cameras.detect import ScanKind
from nvs.formats.cameras.transforms import Split
from nvs.formats.images.depth import DepthFiles
from nvs.formats.images.metadata import ImageInfo
from nvs.formats.images.photos import UnreadableImage, read_info
from nvs.formats.names import fold_name, portable_name
from nvs.geometry.coverage import Coverage
from nvs.geometry.lens import Lens, lens_fault
from nvs.resources import threads_within_memory, usable_cores

Kind = Literal["photos", "video", "colmap", "transforms", "blender", "llff", "dtu", "realestate10k", "co3d"] | ScanKind
Projection = Literal["perspective", "fisheye", "equirectangular"]
Result = TypeVar("Result")

MIN_PHOTOS, MAX_PHOTOS = 3, 20_000
UNSUPPORTED = {
    suffix: reason
    for suffixes, reason in {
        ".gpr .jxl .jxr .bmp .exr .hdr .dpx .jp2 .j2k .tga .ppm .pgm .pnm .psd": (
            "its format is not supported; convert it to JPEG or PNG"
        ),
        ".insp .insv .360": "it is not stitched; export it from the camera's app as an equirectangular JPEG or MP4",
    }.items()
    for suffix in suffixes.split()
}

_MAX_THREADS = 16
_BYTES_PER_PIXEL = 30  # of a full-size image, while it is worked on
_MAX_CENTRE_OFFSET = 0.1  # of the side


@dataclass(frozen=True, eq=False)
class Shot:
    """One image of the source, with its masks and, once they are known, its intrinsics and pose."""

    name: str  # its path below the source's image folder
    path: Path
    info: ImageInfo
    projection: Projection = "perspective"  # the kind of camera model that SfM is to estimate
    lens: Lens | None = None  # lens and pose are unknown for photos, until they are estimated
    pose: np.ndarray | None = None  # [4, 4], in the source's frame
    posed_as_stored: bool = False  # lens and pose describe the stored pixels, not the image stood upright
    masks: tuple[Path, ...] = ()  # black = ignore
    inverted_masks: tuple[Path, ...] = ()  # anything but black = ignore
    object_mask: Path | None = None  # black = empty space
    transparent: tuple[int, ...] = ()  # grey levels that are empty space, where the image is its own object mask
    turned_masks: frozenset[Path] = frozenset()  # those drawn in the other orientation, stored or upright
    split: Split | None = None
    time: float | None = None
    depth_bounds: tuple[float, float] | None = None
    depth: DepthFiles | None = None  # measured by a sensor, over the pixels that the lens describes
    adjacent: tuple[Path, float] | None = None  # of a frame: it and the two around it, and the seconds between those
    margin: float = 0.0  # a border to crop, in long sides

    @property
    def is_panorama(self) -> bool:
        return self.projection == "equirectangular" if self.lens is None else self.lens.is_panorama

    @property
    def files(self) -> list[Path]:
        return list(filter(None, (self.path, *self.masks, *self.inverted_masks, self.object_mask)))

    @property
    def size(self) -> tuple[int, int]:
        """Return the width and height of the pixels that the lens describes."""
        return (self.info.width, self.info.height) if self.posed_as_stored else self.info.upright_size


@dataclass(frozen=True)
class CameraStats:
    """How well one shot's camera is supported, for the report. None stands for what could not be measured."""

    features: int | None = None
    error: float | None = None  # pixels
    inlier_ratio: float | None = None
    gps_residual: Sequence[float] | None = None  # metres east, north and, with an altitude, up from its fix
    resected: bool = False


@dataclass(eq=False)
class Capture:
    kind: Kind
    shots: list[Shot] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # name: why, and what to do
    used: dict[str, str] = field(default_factory=dict)  # every file that is read and is no image: what it gives
    passed_over: dict[str, str] = field(default_factory=dict)  # every other file that is not read: why
    unchosen: list[str] = field(default_factory=list)  # the names of a recording's frames that are no keyframes
    stated_up: np.ndarray | None = None  # a unit vector in the source's frame, if the source says which way is up
    in_metres: bool = False  # whether the source says that its poses are
    is_georeferenced: bool = False  # If so, its axes are also east, north and up, and each shot's `info` has its place.
    videos: dict[str, Path] = field(default_factory=dict)  # by name; their frames become shots later
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    colors: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.uint8))
    reprojection_error: float | None = None  # the mean in pixels, where nvs found the points
    estimated: SparseModel | None = None  # the result of SfM, whose images are named as the shots are
    readout: np.ndarray = field(default_factory=lambda: np.zeros(2))  # of a rolling shutter; see nvs.geometry.shutter
    stats: dict[str, CameraStats] = field(default_factory=dict)  # by shot name
    coverage: Coverage | None = None  # of the subject, in the project frame
    blurred: list[str] = field(default_factory=list)  # the names of shots
    has_poses: bool = True  # if not, the shots all have one pose, for training to start from
    folder: Path = Path()  # the source, or the folder that holds it; the names in `used` and `passed_over` start here
    dataset: Path | None = None  # the folder of a posed dataset
    image_folder: Path | None = None  # the folder below which a posed dataset's images are named
    unposed_reason: str = "the dataset gives it no pose; to have all poses estimated, give the folder of pictures"
    accounted_for: set[Path] = field(default_factory=set)  # the files that have been used, left out or passed over
    notes: list[str] = field(default_factory=list)  # notes for the user, held back until this loader is chosen

    @property
    def needs_poses(self) -> bool:
        return self.kind in ("photos", "video")

    def name_of(self, path: Path, below: Path | None = None) -> str:
        """Return a file's name for the report. Outside the source, it reveals no folder above `below`."""
        whole = absolute(path)
        if whole.is_relative_to(self.folder):
            return whole.relative_to(self.folder).as_posix()
        return f"{path.relative_to(below or path.parent).as_posix()} (outside the source)"

    def use(self, path: Path, gives: str, below: Path | None = None) -> None:
        self.accounted_for.add(path)
        self.passed_over.pop(name := self.name_of(path, below), None)
        self.used[name] = gives

    def pass_over(self, path: Path, reason: str, below: Path | None = None) -> None:
        self.accounted_for.add(path)
        if (name := self.name_of(path, below)) not in self.used:
            self.passed_over[name] = reason

    def leave_out(self, name: str, path: Path, reason: str) -> None:
        self.accounted_for.add(path)
        self.left_out[name] = reason

    def leave_out_invalid(self, name: str, path: Path, cause: str) -> None:
        """One broken camera costs its own image, and not the dataset."""
        self.leave_out(name, path, f"{cause}; correct it, or give the folder of pictures to have the poses estimated")

    def leave_out_shots(self, reasons: dict[str, str]) -> None:
        self.left_out |= reasons
        self.shots = [shot for shot in self.shots if shot.name not in reasons]

    def discard_points(self) -> None:
        self.points, self.colors = self.points[:0], self.colors[:0]

    def discard_frame(self) -> None:
        """Forget all that holds only with the source's own poses."""
        self.stated_up, self.in_metres, self.is_georeferenced = None, False, False
        self.shots = [replace(shot, depth=None) for shot in self.shots]
        self.discard_points()

    def require_shots(self, source: Path) -> None:
        if not (self.shots or self.videos):
            commonest = sorted(by_reason(self.left_out).items(), key=lambda item: -len(item[1]))[:2]
            causes = " ".join(f"{some_of(names)}: {reason}." for reason, names in commonest)
            raise NvsError(f"No picture in {source} can be used. {causes or 'Its dataset lists none.'}")

    def inspect(self, name: str, path: Path) -> ImageInfo | None:
        """Read the image's header. If the image must be left out, record the reason and return None."""
        self.accounted_for.add(path)
        if not path.is_file():
            self.left_out[name] = "the file is missing; restore it, unless it was removed on purpose"
            return None
        try:
            return read_info(path)
        except UnreadableImage as error:
            self.left_out[name] = UNSUPPORTED.get(path.suffix.lower(), error.reason)
            return None

    def add_posed(self, shot: Shot, lens: Lens, *, size_is_stated: bool = True) -> None:
        """Add an imported shot. Its camera describes the stored pixels, unless only the upright image has its shape."""
        if fault := lens_fault(lens):
            self.leave_out_invalid(shot.name, shot.path, fault)
            return
        if (
            not size_is_stated
            and max(abs(lens.cx / lens.width - 0.5), abs(lens.cy / lens.height - 0.5)) > _MAX_CENTRE_OFFSET
        ):
            raise NvsError(
                f"{shot.name} is {lens.width}x{lens.height}, but its camera's centre is at {lens.cx:.0f}, "
                f"{lens.cy:.0f}, so it may have been resized. Use the pictures that were posed, or state their size "
                'as "w" and "h" in a transforms.json.'
            )
        for as_stored in (True, False):
            shot = replace(shot, posed_as_stored=as_stored)
            if same_shape(shot.size, (lens.width, lens.height)):
                self.shots.append(replace(shot, lens=lens.resized(*shot.size)))
                return
        sizes = f"it is {shot.info.width}x{shot.info.height}, but its camera is {lens.width}x{lens.height}"
        self.left_out[shot.name] = f"{sizes}; use the picture that the poses were made from"

    def map_shots(self, title: str, work: Callable[[Shot], Result]) -> list[Result]:
        """Do `work` on every shot, in threads. Shots whose images prove unreadable are left out."""
        results, kept = [], []
        largest = max((shot.info.width * shot.info.height for shot in self.shots), default=1)
        with thread_pool(_BYTES_PER_PIXEL * largest) as pool:
            for shot, future in progress.track(title, [(shot, pool.submit(work, shot)) for shot in self.shots]):
                try:
                    results.append(future.result())
                    kept.append(shot)
                except UnreadableImage as error:
                    self.left_out[shot.name] = error.reason
        self.shots = kept
        return results

    def digest(self, mask_files: Sequence[Sequence[Path]] = ()) -> str:
        """Hash all in the source that bears on the project, but not its location. Projects store the result."""
        digest = hashlib.sha256(self.points.tobytes() + self.colors.tobytes())
        files = [*self.videos.values(), *(path for kind in mask_files for path in kind)]
        digest.update(ascii([*self.videos, *([path.name for path in kind] for kind in mask_files)]).encode())
        if self.stated_up is not None:
            digest.update(ascii(self.stated_up.round(9).tolist()).encode())
        for shot in self.shots:
            roles = (len(shot.masks), len(shot.inverted_masks), shot.object_mask is not None, *shot.transparent)
            pose = None if shot.pose is None else shot.pose.round(9).tolist()
            digest.update(ascii((shot.name, shot.lens, pose, shot.split, shot.time, shot.depth_bounds, roles)).encode())
            files += [*shot.files, *(shot.depth.paths if shot.depth else ())]
        for path in files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]


@contextmanager
def thread_pool(bytes_each: float) -> Iterator[ThreadPoolExecutor]:
    """Provide threads for work on images. After an error or Ctrl-C, work that has not begun is dropped."""
    pool = ThreadPoolExecutor(threads_within_memory(min(usable_cores(), _MAX_THREADS), bytes_each))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def check_image_count(count: int) -> None:
    if count > MAX_PHOTOS:
        raise NvsError(f"The source has {count:,} pictures, and the limit is {MAX_PHOTOS:,}. Use a part of them.")


def same_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Tell whether one size (width, height) is the other scaled, give or take rounding."""
    (small_width, small_height), (width, height) = sorted((first, second))
    return abs(small_width * height - small_height * width) <= 1.5 * max(width, height)


def is_whole_reduction(size: tuple[int, int], full: tuple[int, int]) -> bool:
    """Tell whether `size` is `full` divided by a whole number, rotated or not. An undistorted size seldom is."""
    factor = max(1, round(max(full) / max(*size, 1)))
    return all(abs(long / factor - short) < 1 for long, short in zip(sorted(full), sorted(size), strict=True))


def view_stems(names: Sequence[str]) -> list[str]:
    """Return for each name a path without a suffix that is safe and unique on every file system."""
    wanted = [_safe_stem(name) for name in names]
    reserved, taken, stems = set(map(fold_name, wanted)), set(), []
    for stem in wanted:
        unique, number = stem, 1
        while fold_name(unique) in taken or (number > 1 and fold_name(unique) in reserved):
            number += 1
            unique = f"{stem}_{number}"
        taken.add(fold_name(unique))
        stems.append(unique)
    return stems


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return names


def some_of(names: Iterable[str], most: int = 3) -> str:
    """Shorten a list for a message, as in "a, b, c and 4 more"."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _safe_stem(name: str) -> str:
    path = PurePosixPath(name)
    parts = [part for part in (*path.parent.parts, path.stem) if part not in ("/", "..")]
    return "/".join(map(portable_name, parts))
