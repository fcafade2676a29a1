"""What `estimation` asks of the program `sfm`, and what comes back. Paths are relative to the attempt's folder."""

from dataclasses import dataclass

JOB_FILE, PICTURES = "job.json", "../pictures"
RESULT = "result"  # a folder with a COLMAP model, if one was found, and the evidence
EVIDENCE_FILE = "evidence.json"
PANORAMA_GAIN = 2  # a panorama is searched at this many times the size, for twice as many features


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
    width: int
    height: int
    group: int  # pictures of one group share a lens
    optics: str  # see shots.Optics
    focal: float | None  # in pixels, if EXIF tells


@dataclass(frozen=True)
class Evidence:
    """On one picture, to tell why it was not placed."""

    features: int
    matches: int  # with its best partner
    elsewhere: bool  # whether it is in a model other than the largest
