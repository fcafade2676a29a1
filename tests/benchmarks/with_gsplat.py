"""Train a project's photos with gsplat's rasteriser and default densification, at the published step sizes.

python -m tests.benchmarks.with_gsplat PROJECT STEPS DEVICE OUT.ply prints the loop's seconds. The loss is nvs's fused
one, so gsplat is not held back by a slow SSIM.
"""

import sys
import time

import gsplat
import numpy as np
import torch
from scipy.spatial import KDTree

from nvs.geometry.sh import SH_C0
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.project.directory import open_project
from nvs.project.photos import PhotoCache
from nvs.project.runs import open_run
from nvs.training.loop import plan_step


def first_splats(points, colours, extent):
    """Each parameter's values and step size."""
    gaps = np.sqrt(np.mean(KDTree(points).query(points, 4)[0][:, 1:] ** 2, 1)).clip(1e-7)
    return {
        "means": (points, 1.6e-4 * extent),
        "scales": (np.log(gaps)[:, None].repeat(3, 1), 5e-3),
        "quats": (np.random.default_rng(0).random((len(points), 4)), 1e-3),
        "opacities": (np.full(len(points), np.log(0.1 / 0.9)), 5e-2),
        "sh0": ((colours[:, None] / 255 - 0.5) / SH_C0, 2.5e-3),
        "shN": (np.zeros((len(points), 15, 3)), 2.5e-3 / 20),
    }


def draw(splats, matrices, camera, degree):
    """[3, H, W], and what the strategy needs."""
    shapes = splats["means"], splats["quats"], splats["scales"].exp(), splats["opacities"].sigmoid()
    harmonics = torch.cat([splats["sh0"], splats["shN"]], 1)
    colour, _, facts = gsplat.rasterization(
        *shapes, harmonics, *matrices, camera.width, camera.height, sh_degree=degree, packed=False
    )
    return colour[0].permute(2, 0, 1), facts


def matrices_of(camera, device):
    """World to OpenCV's camera axes [1, 4, 4], and the lens [1, 3, 3]."""
    lens = [[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]]
    return [
        torch.tensor(np.array([each]), dtype=torch.float32, device=device)
        for each in (np.linalg.inv(camera.pose * (1, -1, -1, 1)), lens)
    ]


def main(project, steps, device, output):
    run = open_run(open_project(project), None)
    photos = PhotoCache(run.training_views, device)
    matrices = [matrices_of(photos.get(index).camera, device) for index in range(len(photos))]
    positions = np.array([view.camera.position for view in photos.views])
    extent = 1.1 * np.linalg.norm(positions - positions.mean(0), axis=1).max()
    first = first_splats(*run.project.read_points(), extent)
    splats = torch.nn.ParameterDict({name: torch.tensor(values).float() for name, (values, _) in first.items()}).to(
        device
    )
    optimisers = {name: torch.optim.Adam([splats[name]], rate, eps=1e-15) for name, (_, rate) in first.items()}
    strategy = gsplat.DefaultStrategy(refine_stop_iter=steps // 2)
    state = strategy.initialize_state(scene_scale=extent)
    for number in range(steps):
        view = plan_step(0, number, 0, len(photos)).view
        colour, facts = draw(splats, matrices[view], photos.views[view].camera, min(3, number // 1000))
        strategy.step_pre_backward(splats, optimisers, state, number, facts)
        photometric_loss(colour, photos.get(view).pixels, None, (0, 0, 0), 0.2)[0].backward()
        optimisers["means"].param_groups[0]["lr"] = first["means"][1] * 0.01 ** (number / steps)
        for optimiser in optimisers.values():
            optimiser.step()
            optimiser.zero_grad()
        strategy.step_post_backward(splats, optimisers, state, number, facts, packed=False)
        if not number:  # the first step compiles
            torch.cuda.synchronize(device)
            began = time.perf_counter()
    torch.cuda.synchronize(device)
    print(time.perf_counter() - began)
    gsplat.export_splats(**{name: values.detach() for name, values in splats.items()}, format="ply", save_to=output)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), torch.device(sys.argv[3]), sys.argv[4])
