"""Measure what modelling rolling shutter and motion blur wins back, on a generated video and on a real one."""

from dataclasses import replace
from statistics import fmean

import av
import numpy as np
import torch

from nvs.evaluation.metrics import on_white, psnr
from nvs.evaluation.protocol import fit_camera
from nvs.models.base import Viewpoint
from nvs.models.load import load_model
from nvs.rendering.channels import color_image
from tests.benchmarks.figures import Figure
from tests.benchmarks.training import Experiment, compare
from tests.support.handheld import HandheldVideo, frame_number

_CLEAN = HandheldVideo()
_SHAKEN = replace(_CLEAN, readout=0.025, exposure=1 / 60)
_MARGIN = 20  # pixels; a sheared or undistorted frame does not show all of the clean one


def generated(bench, folder, *, steps=1000):
    """Each version's loss is against its own score on the clean video, so that other gains do not count."""
    clean, shaken = _CLEAN.write(folder / "clean.mp4"), _SHAKEN.write(folder / "shaken.mp4")

    def scores(version, video):
        experiment = Experiment(bench, folder / video.stem, video, version=version)
        experiment.train("splat", "--steps", steps, "--holdout", 8, "--seed", 0)
        return experiment.score()["psnr"], sharp_psnr(experiment.run, clean)

    (new,), (old,) = bench.interleave(lambda version, _: np.array([scores(version, clean), scores(version, shaken)]).T)
    figures = []
    for what, ours, theirs in zip(("held-out frames", "sharp novel views"), new, old, strict=True):
        won = 100 * (1 - (ours[0] - ours[1]) / (theirs[0] - theirs[1]))
        note = f"{ours[1]:.2f} dB; the baseline has {theirs[1]:.2f}"
        figures += [
            Figure(f"{what}: the loss won back, %", won, at_least=200 / 3, note=note),
            Figure("  on the clean video, dB", ours[0], at_least=theirs[0] - 0.1),
        ]
    return figures


def sharp_psnr(run, clean):
    """Score plain renders against the `clean` video, at the instants of the held-out frames.

    A project has a coordinate frame of its own, so each camera is first aligned to the clean picture.
    """
    model, scores, (width, height) = load_model(run, torch.device("cpu")), [], _CLEAN.size
    inside = np.pad(np.ones((height - 2 * _MARGIN, width - 2 * _MARGIN), bool), _MARGIN)
    with av.open(str(clean)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    for view in run.held_out_views:
        exact = on_white(frames[frame_number(view)])
        left, top = (view.camera.width - width) // 2, (view.camera.height - height) // 2
        camera = view.camera.cut((left, top, left + width, top + height))
        for _ in range(2):
            camera = fit_camera(model, Viewpoint(camera), exact, inside)
        scores.append(psnr(on_white(color_image(model, Viewpoint(camera))), exact, inside))
    return fmean(scores)


def real(bench, folder, *, source, seconds):
    (old, new), _, _ = compare(bench, folder, bench.data / source, "splat", seconds, "--holdout", 8)
    return [old, Figure(new.name, new.value, at_least=old.value + 0.5, note=new.note)]
