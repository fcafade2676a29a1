"""The geometry that feed-forward methods share, and stereo magnification's, against exact scenes and brute force."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nvs.models.feed_forward.network import Sources, TargetRays, composite
from nvs.models.feed_forward.pixelnerf import PixelNerf
from nvs.models.feed_forward.projection import project, sample_features
from nvs.models.feed_forward.scenes import Example, PosedImage
from nvs.models.feed_forward.srt import Srt
from nvs.models.feed_forward.stereo_magnification import Planes, PredictedMpi, StereoMagnification, _depth_loss
from tests.support.scenes import facing_cameras

CAMERAS = [replace(camera, fy=37.0, cx=14.0) for camera in facing_cameras(3, 32)]


def coordinates(camera):
    """An image [2, H, W] whose values are its pixels' own coordinates, so that interpolating it is exact."""
    return torch.from_numpy(camera.pixel_centres()).float().permute(2, 0, 1)


def all_rays(camera, **more):
    return TargetRays.through(camera, (2.0, 6.0), torch.arange(camera.width * camera.height), **more)


def test_points_along_rays_are_sampled_where_the_other_cameras_see_them():
    target = all_rays(CAMERAS[0], generator=torch.Generator().manual_seed(0))
    depths = target.depths(target.stratified(4), in_disparity=True)
    assert torch.equal(((1 / 2 - 1 / depths) * 12).long(), torch.arange(4).expand_as(depths))
    points = target.points(depths)
    with torch.autocast("cpu", torch.bfloat16):
        coords, found, visible = project(CAMERAS, points)
    sampled, places = sample_features([coordinates(each) for each in CAMERAS], coords), points.movedim(0, -1).numpy()
    assert np.allclose(found[0], depths, atol=1e-5)
    assert np.allclose(sampled[0], CAMERAS[0].pixel_centres().reshape(-1, 1, 2), atol=1e-3)
    for index, camera in enumerate(CAMERAS):
        assert np.array_equal(visible[index], camera.sees(places))
        assert np.allclose(sampled[index], camera.project(places)[0].clip(0.5, (31.5, 23.5)), atol=1e-3)


def test_compositing_is_the_over_operator_and_skips_what_is_cropped():
    target, generator = all_rays(CAMERAS[0]), torch.Generator().manual_seed(0)
    alphas, colors = (torch.rand(len(target), 5, *more, generator=generator) for more in ((), (3,)))
    depths = target.depths(target.stratified(5), in_disparity=False)
    cropped = all_rays(CAMERAS[0], keeps=lambda points: points[1] > 3.5)
    for rays, kept in ((target, alphas), (cropped, alphas * (target.points(depths)[1] > 3.5))):
        expected = torch.zeros(len(target), 4)
        for index in reversed(range(5)):
            expected = expected.lerp(torch.cat([colors[:, index], torch.ones(len(target), 1)], 1), kept[:, index, None])
        assert torch.allclose(composite(rays, depths, alphas, colors).rgba.T, expected, atol=1e-5)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_plane_sweep_takes_each_plane_to_where_the_other_camera_sees_it(stride):
    planes, own = Planes(CAMERAS[0], torch.tensor([1.5, 4.0])), CAMERAS[0].scaled(1 / stride)
    swept, seen = planes.sweep(CAMERAS[1], coordinates(CAMERAS[1]), stride)
    places = own.position + planes.depths.numpy()[:, None, None, None] * own.directions(own.pixel_centres())
    assert np.array_equal(seen[:, 0], CAMERAS[1].sees(places)) and 0 < seen.mean() < 1
    assert np.allclose(swept.movedim(1, -1), CAMERAS[1].project(places)[0].clip(0.5, (31.5, 23.5)), atol=1e-3)


def test_an_opaque_plane_is_rendered_at_its_depth_from_another_camera():
    reference, camera, rgba = CAMERAS[0], CAMERAS[1], torch.zeros(3, 4, 24, 32)
    rgba[1, :2], rgba[1:, 3] = coordinates(reference), 1
    network = StereoMagnification().small().make_network()
    rendered = network.render_rays(
        PredictedMpi(Planes(reference, torch.tensor([2.0, 3.0, 5.0])), rgba), all_rays(camera)
    )
    depth = (rendered.weights * rendered.depths).sum(1, keepdim=True).numpy()
    pixels, depths = reference.project(
        camera.position + depth * camera.directions(camera.pixel_centres()).reshape(-1, 3)
    )
    assert np.allclose(depths, 3, atol=1e-4)
    assert np.allclose(rendered.rgba[:2].T, pixels.clip(0.5, (31.5, 23.5)), atol=1e-3)


def test_the_depth_loss_is_least_for_the_weights_that_interpolate_the_disparity():
    weights = torch.tensor([0, 0.75, 0.25, 0])[:, None, None].requires_grad_()  # planes at disparities 4, 3, 2 and 1
    _depth_loss(weights, torch.tensor([[1 / 2.75]]), (0.25, 1.0)).backward()
    assert torch.allclose(weights.grad.flatten(), torch.tensor([0.0, -1, -1, 0]), atol=1e-5)


@pytest.mark.parametrize(
    "method",
    [StereoMagnification(num_planes=16, width=4), *(kind().small() for kind in (StereoMagnification, PixelNerf, Srt))],
)
def test_masked_pixels_of_the_sources_do_not_reach_the_picture(method):
    network, mask = method.load_network(None), torch.ones(24, 32, dtype=torch.bool)
    mask[4:20, 8:24] = False

    def picture(hidden, mask_given):
        pixels = torch.full((3, 24, 32), 90, dtype=torch.uint8).where(mask, hidden)
        sources = [PosedImage.from_pixels(camera, pixels, (2.0, 6.0), mask_given) for camera in CAMERAS[:2]]
        return network.render_rays(network.encode_scene(Sources(sources, [])), all_rays(CAMERAS[2])).rgba

    network.mixed_precision = False
    assert torch.allclose(picture(255, mask), plain := picture(90, None), atol=1e-4)
    assert not torch.allclose(picture(255, None), plain, atol=1e-4)
    assert picture(255, torch.zeros_like(mask)).isfinite().all()


@pytest.mark.parametrize(("share_planes", "lr"), [(False, 0.02), (True, 0.005)])
def test_both_sizes_learn_an_example(share_planes, lr):
    torch.manual_seed(0)
    network = StereoMagnification(num_planes=16, width=4, share_planes=share_planes).make_network()
    images = []
    for camera in CAMERAS:  # a painted wall
        rays = camera.directions(camera.pixel_centres())
        wall = camera.position + rays * (3 - camera.position[1]) / rays[..., 1:2]
        pixels = 127 + 120 * np.sin(wall @ [[6, 9, 2], [0, 0, 0], [5, -3, 8]])
        images.append(PosedImage.from_pixels(camera, torch.from_numpy(pixels).byte().permute(2, 0, 1), (1.5, 9.0)))
    optimizer, generator, errors = torch.optim.Adam(network.parameters(), lr), torch.Generator().manual_seed(0), []
    for _ in range(25):
        optimizer.zero_grad()
        errors.append(float(network.loss([Example(images[:2], images[2:])], 512, generator).backward().squared_error))
        optimizer.step()
    assert errors[-1] < 0.6 * errors[0]
