"""`Network` is the learned part of a feed-forward method. This file also has its rays, and their volume rendering."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from nvs.geometry.camera import Camera
from nvs.kernels.field_layout import even_starts
from nvs.kernels.ops.compositing import ray_weights
from nvs.models.feed_forward.scenes import Bounds, Example, PosedImage, over_white
from nvs.models.fields.networks import has_bfloat16
from nvs.models.method import StepLoss
from nvs.models.rays import Rays, generate_rays, image_plane_coords, pixel_angle

_GPU_CHUNK_SCALE = 8


@dataclass(frozen=True)
class TargetRays:
    """These are rays of one target camera, in the frame of the sources' cameras. Autocast must not round them."""

    rays: Rays  # with a `generator` only in training
    camera: Camera
    bounds: Bounds

    @classmethod
    def through(cls, camera: Camera, bounds: Bounds, pixels: Tensor, **more: Any) -> Self:
        """Return the rays through the centres of `pixels` [R], which count row by row. `more` are fields of `Rays`."""
        coords = image_plane_coords(camera, pixels % camera.width + 0.5, pixels // camera.width + 0.5)
        angles = coords.new_full(pixels.shape, pixel_angle(camera))
        return cls(
            replace(generate_rays(coords.new_tensor(camera.pose)[..., None], coords, angles), **more), camera, bounds
        )

    def __len__(self) -> int:
        return len(self.rays)

    @property
    def cosines(self) -> Tensor:
        """The depth [R] at a distance of 1 along each ray."""
        directions = self.rays.directions
        return (directions * directions.new_tensor(self.camera.forward)[:, None]).sum(0)

    def stratified(self, count: int) -> Tensor:
        """Return fractions [R, count], one in each equal part of 0 to 1: at random in training, else in the middle."""
        generator, device = self.rays.generator, self.rays.directions.device
        shifts = 0.5 if generator is None else torch.rand(len(self), count, generator=generator, device=device)
        return ((torch.arange(count, device=device) + shifts) / count).expand(len(self), -1)

    def depths(self, fractions: Tensor, *, in_disparity: bool) -> Tensor:
        """Map `fractions` from 0 to 1 to depths from near to far, linearly in depth or in disparity."""
        near, far = self.bounds
        return 1 / (1 / near + fractions * (1 / far - 1 / near)) if in_disparity else near + fractions * (far - near)

    def points(self, depths: Tensor) -> Tensor:
        """Return the points [3, R, S] at `depths` [R, S]."""
        return torch.addcmul(self.rays.origins[..., None], (self.rays.directions / self.cosines)[..., None], depths)


@dataclass(frozen=True)
class RenderedRays:
    rgba: Tensor  # [4, R], premultiplied
    weights: Tensor | None = None  # [R, S] of alpha compositing; None from a network that has no geometry
    depths: Tensor | None = None  # [R, S], ascending, along the target camera's optical axis
    coarse: "RenderedRays | None" = None  # a first pass, which must match the photo too
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # weighted regularizers, only in training


def composite(target: TargetRays, depths: Tensor, alphas: Tensor, colors: Tensor) -> RenderedRays:
    """Blend `colors` [R, S, 3] front to back by `alphas` [R, S] at `depths` [R, S]. What is cropped away is empty."""
    if target.rays.keeps is not None:
        alphas = alphas * target.rays.keeps(target.points(depths))
    weights = ray_weights(alphas.flatten(), even_starts(len(alphas), alphas.shape[1], alphas.device)).view(alphas.shape)
    rgba = torch.cat([(weights[..., None] * colors).sum(1).T, weights.sum(1)[None]])
    return RenderedRays(rgba, weights, depths)


@dataclass(frozen=True)
class Sources:
    images: Sequence[PosedImage]
    features: Sequence[Any]  # for each image, the result of `Network.encode_image`

    @property
    def cameras(self) -> list[Camera]:
        return [image.camera for image in self.images]


class Network(nn.Module):
    """A subclass gives `render_rays`, and usually one or both of the encoders.

    Its parameters take their first values from torch's global generator, which the caller seeds. Batch statistics
    would differ between ranks and between training and rendering, so it normalizes by instance, group or layer.
    """

    chunk_size: int = 1024  # rays that a CPU renders at once
    mixed_precision: bool = True

    def encode_image(self, image: PosedImage) -> Any:
        """Return the features of one photo. A model caches them, since neighbouring views share most sources."""
        return None

    def encode_scene(self, sources: Sources) -> Any:
        """Return what `render_rays` reads. A model keeps it for as long as its views have the same sources."""
        return sources

    def render_rays(self, encoding: Any, target: TargetRays) -> RenderedRays:
        raise NotImplementedError

    def render_view(
        self, encoding: Any, camera: Camera, bounds: Bounds, keeps: Callable[[Tensor], Tensor] | None
    ) -> Iterator[RenderedRays]:
        """Yield all of a camera's pixels in chunks, row by row. A network whose rays interact overrides this."""
        device = next(self.parameters()).device
        size = self.chunk_size * (1 if device.type == "cpu" else _GPU_CHUNK_SCALE)
        for pixels in torch.arange(camera.width * camera.height, device=device).split(size):
            yield self.render_rays(encoding, TargetRays.through(camera, bounds, pixels, keeps=keeps))

    def encode_examples(self, examples: Sequence[Example]) -> list[Any]:
        """Return the encoding of each example's sources. A network may override this to encode all in one batch."""
        return [
            self.encode_scene(Sources(each.sources, [self.encode_image(image) for image in each.sources]))
            for each in examples
        ]

    def render_targets(self, encodings: Sequence[Any], targets: Sequence[TargetRays]) -> list[RenderedRays]:
        """Render equally many rays of each target from its encoding. A network may override this to batch them."""
        return [self.render_rays(encoding, target) for encoding, target in zip(encodings, targets, strict=True)]

    def loss(self, examples: Sequence[Example], rays: int, generator: torch.Generator) -> StepLoss:
        """Return the mean loss of so many `rays`, shared among all targets."""
        encodings = self.encode_examples(examples)
        pairs = [(encodings[index], image) for index, example in enumerate(examples) for image in example.targets]
        count, device = max(1, rays // len(pairs)), examples[0].targets[0].rgba.device
        chosen = [
            torch.randint(each.rgba[0].numel(), (count,), generator=generator, device=device) for _, each in pairs
        ]
        targets = [
            TargetRays.through(image.camera, image.bounds, pixels, generator=generator)
            for (_, image), pixels in zip(pairs, chosen, strict=True)
        ]
        results = self.render_targets([encoding for encoding, _ in pairs], targets)
        terms, errors = dict[str, Tensor](), []
        for (_, image), pixels, rendered in zip(pairs, chosen, results, strict=True):
            for name, term in {**self.ray_losses(rendered, image, pixels), **rendered.losses}.items():
                terms[name] = terms.get(name, 0) + term / len(pairs)
            errors.append(color_error(rendered, image, pixels).detach())
        return StepLoss.from_terms(terms, torch.stack(errors).mean())

    def ray_losses(self, rendered: RenderedRays, image: PosedImage, pixels: Tensor) -> dict[str, Tensor]:
        """Return the weighted loss terms of the rays through `pixels` [R] of a target."""
        coarse = {} if rendered.coarse is None else {"coarse": color_error(rendered.coarse, image, pixels)}
        return {"color": color_error(rendered, image, pixels), **coarse}

    def autocast(self) -> torch.autocast:
        """Within this context, layers multiply in bfloat16 if the device is quick at that.

        It is for the layers alone: coordinates and positional encodings need float32.
        """
        device = next(self.parameters()).device
        return torch.autocast(device.type, torch.bfloat16, self.mixed_precision and _is_quick_at_bfloat16(device))


def color_error(rendered: RenderedRays, image: PosedImage, pixels: Tensor, power: int = 2) -> Tensor:
    """Return the mean squared error over white at `pixels` [R], or that of another `power`. Masked pixels add 0."""
    errors = (over_white(rendered.rgba) - over_white(image.rgba.flatten(1)[:, pixels])).abs() ** power
    return (errors if image.mask is None else errors * image.mask.flatten()[pixels]).mean()


def _is_quick_at_bfloat16(device: torch.device) -> bool:
    return has_bfloat16(device) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
