"""pixelNeRF and SRT against brute force, their invariances, and the parts that they brought."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation
from torch import nn
from torch.nn import functional

import nvs
from nvs.errors import NvsError
from nvs.geometry.poses import rigid
from nvs.models.feed_forward.network import Sources, TargetRays
from nvs.models.feed_forward.pixelnerf import PixelNerf
from nvs.models.feed_forward.scenes import Example, over_white
from nvs.models.feed_forward.srt import Srt
from nvs.models.muon import muon_step
from nvs.synthetic.procedural.objects import generated_objects, unseen_object
from nvs.training.loop import plan_batch, take_steps
from tests.support.exact_project import write_object_project

PIXELS = torch.arange(40, 4096, 97)
# Those named for the papers have the papers' parts, at a size that runs in a moment.
METHODS = {
    "pixelnerf": PixelNerf().small(),
    "pixelnerf-paper": PixelNerf(max_size=32, encoder_width=4, features=8, width=16, coarse_samples=8, fine_samples=4),
    "srt": Srt().small(),
    "srt-paper": Srt(max_size=32, conv_width=2, frequencies=4, width=24, encoder_layers=2),
}


def random_network(name):
    """No layer is zero, as some are at the start, so that every path counts."""
    network, generator = (
        replace(METHODS[name], mixed_precision=False).load_network(None),
        torch.Generator().manual_seed(1),
    )
    for values in network.parameters():
        values.data += torch.randn(values.shape, generator=generator) * 0.7 / values[0].numel() ** 0.5
    return network.requires_grad_(False)


def photos(count, index=0):
    return [unseen_object(index).image(view) for view in range(count)]


def rays_of(image):
    return TargetRays.through(image.camera, image.bounds, PIXELS)


def render(network, sources, target):
    return network.render_rays(network.encode_scene(Sources(sources, [])), rays_of(target)).rgba


def bilinear(maps, pixels):
    """Look `maps` [C, h, w] up at `pixels` [N, 2] of a photo of 64 x 64."""
    x, y = (pixels * maps.shape[1] / 64 - 0.5).T
    return np.column_stack([map_coordinates(each, [y, x], order=1, mode="nearest") for each in maps.numpy()])


def test_pixelnerf_is_the_quadrature_of_its_field_at_each_points_projections():
    network, (*sources, target) = random_network("pixelnerf"), photos(3)
    encoding, camera, (near, far) = network.encode_scene(Sources(sources, [])), target.camera, target.bounds
    count, expected = network.settings.coarse_samples, []
    for direction in camera.directions(camera.pixel_centres().reshape(-1, 2)[PIXELS]):
        points = camera.position + (near + (far - near) * (np.arange(count)[:, None] + 0.5) / count) * direction
        pixels = [each.camera.project(points)[0] for each in sources]
        rgba = 2 * np.array([bilinear(each.rgba, at) for each, at in zip(sources, pixels, strict=True)]) - 1
        features = np.array([bilinear(each, at) for each, at in zip(encoding.features, pixels, strict=True)])
        inputs = []
        for source, own in zip(sources, rgba, strict=True):
            axes = source.camera.pose[:3, :3]  # The middle of its bounds is the origin, and they are 1 either way.
            position, heading = points @ axes, np.tile(direction @ axes / np.linalg.norm(direction), (count, 1))
            angles = np.hstack([np.pi * 2**octave * position for octave in range(3)])
            radius = 2 * (points**2).sum(1, keepdims=True) - 1
            extras = radius, own, 4 * np.abs(own - rgba.mean(0)), np.full((count, 1), 4 / len(sources) - 2)
            inputs.append(np.hstack([position, np.sin(angles), np.cos(angles), heading, *extras]))
        raw = network.fields[0](torch.tensor(np.array(inputs)).float(), torch.tensor(features).float()).double()
        total, transmittance = torch.zeros(4, dtype=torch.float64), 1.0
        for values in raw[torch.tensor((rgba[..., 3] > -1).all(0))]:
            alpha = 1 - torch.exp(-32 * functional.softplus(4 * values[3] - 1) * np.linalg.norm(direction) / count)
            total += transmittance * alpha * torch.cat([values[:3].sigmoid(), torch.ones(1)])
            transmittance *= 1 - alpha
        expected.append(total)
    expected = torch.stack(expected, 1).float()
    assert expected[3].min() == 0 and expected[3].max() > 0.3
    torch.testing.assert_close(render(network, sources, target), expected, atol=1e-3, rtol=0)


def test_pixelnerf_renders_and_learns_where_every_sample_is_outside_the_visual_hull():
    network, (source, target) = random_network("pixelnerf").requires_grad_(), photos(2)
    rgba = render(network, [replace(source, rgba=0 * source.rgba)], target)
    rgba.sum().backward()
    assert not rgba.any()


def test_the_small_pixelnerfs_activations_do_not_grow_with_its_convolutions_weights():
    network, images = random_network("pixelnerf"), photos(1)[0].color[None]
    expected = network.resnet(images)[-1]
    for name, values in network.resnet.layers.named_parameters():
        values *= 30 if ".conv" in name else 1
    torch.testing.assert_close(network.resnet(images)[-1], expected, atol=1e-3, rtol=1e-3)


def test_srts_layer_is_torchs_transformer_layer():
    layer, tokens = random_network("srt").encoder[0], torch.randn(2, 7, 96, generator=torch.Generator().manual_seed(0))
    truth = nn.TransformerEncoderLayer(96, 3, 192, dropout=0, batch_first=True, norm_first=True)
    layer.memory[0] = truth.norm1 = layer.query[0]
    for part in ("weight", "bias"):
        joined = torch.cat([getattr(layer.query[1], part), getattr(layer.memory[1], part)])
        setattr(truth.self_attn, f"in_proj_{part}", nn.Parameter(joined))
    truth.self_attn.out_proj, truth.norm2 = layer.output, layer.mlp[0]
    truth.linear1, _, truth.linear2 = layer.mlp[1]
    torch.testing.assert_close(layer(tokens, layer.memory(tokens)), truth(tokens), atol=1e-4, rtol=0)


def test_srt_gives_a_token_the_ray_that_a_view_has_through_its_patch():
    network, sources, seen = random_network("srt"), photos(2), []
    for embedding in (network.source_ray_embedding, network.target_ray_embedding):
        embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    patches = TargetRays.through(sources[1].camera.resized(8, 8), sources[1].bounds, torch.arange(64))
    network.render_rays(network.encode_scene(Sources(sources, [])), patches)
    torch.testing.assert_close(seen[0][64:], seen[1][0], atol=1e-4, rtol=0)


def test_srt_is_a_light_field():
    network, (*sources, target) = random_network("srt"), photos(3)
    encoding, ray = network.encode_scene(Sources(sources, [])), TargetRays.through(target.camera, (1, 2), PIXELS[:1])
    pose = target.camera.pose.copy()
    pose[:3, 3] += ray.rays.directions[:, 0].numpy()
    further = TargetRays.through(target.camera.at(pose), (1, 2), PIXELS[:1])
    torch.testing.assert_close(*(network.render_rays(encoding, each).rgba for each in (ray, further)))


@pytest.mark.parametrize("name", METHODS)
def test_views_depend_on_the_sources_but_not_on_their_order_or_the_worlds_frame(name):
    network, (target, a, b, c) = random_network(name), photos(4)
    expected, motion = render(network, [a, b, c], target), rigid(Rotation.random(rng=0).as_matrix(), np.arange(3.0))

    def moved(image, scale=7.0):
        pose = motion @ image.camera.pose
        pose[:3, 3] *= scale
        return replace(image, camera=image.camera.at(pose), bounds=tuple(scale * each for each in image.bounds))

    reordered = [a, c, b] if name.startswith("srt") else [c, a, b]  # SRT's first source gives its frame.
    torch.testing.assert_close(render(network, reordered, target), expected, atol=1e-4, rtol=0)
    in_another_frame = render(network, [moved(each) for each in (a, b, c)], moved(target))
    torch.testing.assert_close(in_another_frame, expected, atol=1e-3, rtol=0)
    assert (render(network, [a, b, replace(c, rgba=1 - c.rgba)], target) - expected).abs().max() > 1e-3


@pytest.mark.parametrize("name", METHODS)
def test_a_batch_renders_as_its_examples_do_alone(name):
    network, sets = random_network(name), [photos(3, index) for index in range(2)]
    encodings = network.encode_examples([Example(each[1:], []) for each in sets])
    for each, together in zip(sets, network.render_targets(encodings, [rays_of(s[0]) for s in sets]), strict=True):
        torch.testing.assert_close(together.rgba, render(network, each[1:], each[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", METHODS)
def test_pretraining_moves_every_parameter_and_resumes_exactly(name):
    method, cpu = replace(METHODS[name], examples_per_step=1, rays_per_step=64, fewest_sources=2), torch.device("cpu")

    def after(state, steps):
        trainer = method.start_pretraining(generated_objects(3), cpu, 0, state)
        for number in steps:
            take_steps(trainer, plan_batch(0, number, 0.3, 1))
        return trainer.state()

    start, whole, resumed = after(None, []), after(None, range(3)), after(after(None, range(2)), [2])
    assert all(torch.equal(whole[key], resumed[key]) for key in whole)
    assert [key for key in whole if key.startswith("network.") and torch.equal(whole[key], start[key])] == []


def test_a_steps_examples_have_equally_many_sources_and_other_targets():
    scenes, rng, counts = [unseen_object(0), unseen_object(1)], np.random.default_rng(0), set()
    for neighborhood in [4, 50] * 15:
        examples = PixelNerf(neighborhood=neighborhood).draw_examples(scenes, rng)
        counts.add(tuple(len(each.sources) for each in examples))
        assert all(each.targets and set(each.targets).isdisjoint(each.sources) for each in examples)
    assert counts == {(1, 1), (2, 2), (3, 3)}


@pytest.mark.parametrize("method", ["pixelnerf", "srt"])
def test_weights_render_a_project_from_one_photo_as_the_network_does(tmp_path, method):
    project, options = write_object_project(tmp_path / "project", unseen_object(0)), {"device": "cpu"}
    settings = {"examples_per_step": 1, "mixed_precision": False}
    made = nvs.pretrain(
        ["generated:objects"], method=method, steps=1, output=tmp_path / "w", settings=settings, **options
    )
    nvs.train(project=project, weights=made.weights, sources=["1.png"], **options)
    (target, source), scene = photos(2), nvs.load(project=project, **options)
    with torch.no_grad():
        expected = render(METHODS[method].load_network(load_file(made.weights)), [source], target)
    picture = scene.render(target.camera).rgb.reshape(-1, 3)[PIXELS]
    np.testing.assert_allclose(picture, over_white(expected).T, atol=0.02)


@pytest.mark.parametrize("shape", [(16, 48), (64, 16), (16, 4, 3, 3)])
def test_muon_steps_along_the_singular_vectors_of_the_momentum(shape):
    generator = torch.Generator().manual_seed(0)
    start, grad, before = torch.randn(3, *shape, generator=generator)
    values, momentum = start.clone(), before.clone()
    muon_step(values, torch.full(shape, torch.nan), momentum, 0.1, 0.5)
    assert torch.equal(values, start) and torch.equal(momentum, before)
    muon_step(values, given := grad.clone(), momentum, 0.1, 0.5)
    torch.testing.assert_close(momentum, 0.95 * before + 0.05 * grad)
    left, _, right = torch.linalg.svd((0.95 * momentum + 0.05 * grad).flatten(1), full_matrices=False)
    step = (0.95 * start - values).flatten(1)
    singular = left.T @ step @ right.T / (0.1 * 0.2 * max(step.shape) ** 0.5)
    torch.testing.assert_close(singular, singular.diag().diag(), atol=1e-3, rtol=0)
    assert singular.diag().min() > 0.65 and singular.diag().max() < 1.25 and not given.any()


def test_a_backbone_gives_the_features_of_transformers_resnet(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 16], depths=[1, 2, 1], layer_type="basic")
    truth, generator, stored = transformers.ResNetModel(config).eval(), torch.Generator().manual_seed(0), {}
    names = {"embedder.embedder.convolution": "conv1", "embedder.embedder.normalization": "bn1"}
    for stage, block in product(range(3), range(2)):
        theirs, timms = f"encoder.stages.{stage}.layers.{block}", f"layer{stage + 1}.{block}"
        for index, (part, short) in enumerate((("convolution", "conv"), ("normalization", "bn"))):
            names |= {f"{theirs}.layer.{layer}.{part}": f"{timms}.{short}{layer + 1}" for layer in range(2)}
            names[f"{theirs}.shortcut.{part}"] = f"{timms}.downsample.{index}"
    for name, values in truth.state_dict().items():
        if values.dim() == 1:
            values.uniform_(0.5, 1.5, generator=generator)
        module, _, part = name.rpartition(".")
        stored[f"{names[module]}.{part}"] = values
    save_file(stored, tmp_path / "model.safetensors")
    method = replace(METHODS["pixelnerf-paper"], backbone=str(tmp_path), encoder_blocks=(1, 2))
    images = torch.rand(1, 3, 32, 32, generator=generator)
    normalized = (images - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor(
        [0.229, 0.224, 0.225]
    ).view(3, 1, 1)
    expected = truth(normalized, output_hidden_states=True).hidden_states[1:3]
    torch.testing.assert_close(method.load_network(None).resnet(images)[1:], list(expected), atol=1e-4, rtol=1e-4)
    with pytest.raises(NvsError, match="encoder_width=4 --set encoder_blocks=1,2,1"):
        replace(method, encoder_blocks=(3, 4, 6)).load_network(None)
    (tmp_path / "model.safetensors").write_bytes(b"no weights")
    with pytest.raises(NvsError, match="is not a ResNet"):
        method.load_network(None)
