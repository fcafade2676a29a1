"""What `estimation` asks of the program `sfm`, and what comes back. Paths are relative to the attempt's folder.

Progress goes to stdout, one JSON list [title, fraction, detail] a line.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

JOB_FILE, PICTURES = "job.json", "../pictures"
OBJECT_MASKS = "../masks"  # those of the first attempt, which hide all but the object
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
    surroundings: bool = False  # also use what the object masks hide, provided that the object stands still in it


@dataclass(frozen=True)
class JobPicture:
    name: str  # plain ASCII; COLMAP loses others
    width: int
    height: int
    group: int  # pictures of one group share a lens
    optics: str  # see shots.Optics
    focal: float | None  # in pixels, if EXIF tells
    order: int = 0  # rises by 1 in time, or else by name; and by more than the number of pictures between sequences
    is_frame: bool = False  # of a video
    fix: Sequence[float] | None = None  # by GPS: metres east, north and up from another picture


@dataclass(frozen=True)
class Evidence:
    """On one picture, to tell how well it was placed, or why it was not."""

    features: int
    matches: int  # with its best partner
    elsewhere: bool  # whether it is in a model other than the largest
    turning: bool = False  # whether it differs from its best partner only by a rotation
    object_moved: bool = False  # whether the object contradicts the cameras that its surroundings gave
    agreement: float | None = None  # the share of its matches that its pose explains
    gps_miss: float | None = None  # metres
    placed_again: bool = False
    fault: str | None = None  # what its pose contradicted, if it was taken out of the model


Item = TypeVar("Item")


def report(title: str, fraction: float | None, detail: str = "") -> None:
    os.write(1, json.dumps([title, fraction, detail]).encode() + b"\n")


def batches(title: str, items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    """pycolmap reports nothing while it extracts or matches, so it gets the work in portions."""
    for start in range(0, len(items), size):
        report(title, start / len(items), f"{start}/{len(items)}")
        yield items[start : start + size]
    report(title, 1.0, f"{len(items)}/{len(items)}")
