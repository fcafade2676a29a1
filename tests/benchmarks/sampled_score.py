"""Print a field's held-out PSNR, estimated from every Nth row and column of the photos at their full size.

    python -m tests.benchmarks.sampled_score PROJECT N [RUN]

A deep network takes a CPU half a minute for each picture of lego.
"""

import sys
from statistics import fmean

import numpy as np
import torch

from nvs.evaluation.metrics import on_white
from nvs.models.load import load_run
from nvs.models.rays import camera_rays


@torch.no_grad()
def sampled_psnr(model, view, stride):
    """For a project with alpha, on white."""
    camera, part = view.camera, np.s_[stride // 2 :: stride, stride // 2 :: stride]
    chosen = torch.arange(camera.height * camera.width).view(camera.height, -1)[part].flatten()
    rays, colours = model.box.normalize_rays(camera_rays(camera, model.device)), []
    for some in chosen.split(model.chunk_size):
        trace = model.trace(rays[some], torch.full((len(some),), 0.5))
        colours.append((trace.color + 1 - trace.alpha).clamp(0, 1).T.numpy())
    return -10 * np.log10(np.mean((np.concatenate(colours) - on_white(view.read_picture()[part]).reshape(-1, 3)) ** 2))


if __name__ == "__main__":
    run, model = load_run(sys.argv[1], (sys.argv[3:] or [None])[0], "cpu")
    print(fmean(sampled_psnr(model, view, int(sys.argv[2])) for view in run.held_out_views))
