"""What `estimation` asks of `sfm_worker`. Both work in one folder, and all of these names are relative to it."""

from dataclasses import dataclass

JOB_FILE, PICTURES, MASKS, MODEL = "job.json", "pictures", "masks", "model"


@dataclass(frozen=True)
class Effort:
    size: int  # the long side, in pixels, that features are sought at
    features: int  # the most in a picture
    contrast: float  # the least that makes a feature
    partners: int  # how many look-alikes each picture is matched with
    lenient: bool = False  # accept short baselines and few matches


@dataclass(frozen=True)
class JobPicture:
    name: str  # plain ASCII; COLMAP loses others
    long_side: int
    group: int  # pictures of one group share a lens
    focal: float | None  # in pixels, if EXIF tells
    centre: tuple[float, float]
