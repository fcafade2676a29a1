"""IBRNet's network renders in three passes, each over a grid of neighbouring rays.

The coarse pass sweeps the whole depth range at a quarter of the resolution. The middle one, at a half, looks closer
where that found something. The fine pass takes a few samples of each pixel's ray, and blends the sources' colours.
V counts source views, R rays, S the samples of a ray, and C channels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera, Window
from nvs.models.feed_forward.ibrnet import proposals
from nvs.models.feed_forward.ibrnet.layers import FeatureEncoder, RayTransformer
from nvs.models.feed_forward.ibrnet.views import NUM_BLEND_CONTROLS, NUM_SUBSETS, ViewLayout
from nvs.models.feed_forward.network import Network, RenderedRays, Sources, TargetRays, color_error, composite
from nvs.models.feed_forward.projection import project, sample_planar
from nvs.models.feed_forward.scenes import Bounds, Example, PosedImage
from nvs.models.method import StepLoss

STRIDE = 4  # of the coarse pass and of its features, in pixels

_PLANE_SPACING = 2.5  # pixels of disparity between coarse samples, in the source of median baseline
_MIN_PLANES = 12
_LOGIT_SCALE = 4.0
_BLUR_SIZES = (3, 5)
_CPU_TILE, _GPU_TILE = 1 << 17, 1 << 22  # samples
_CPU_CHUNK, _GPU_CHUNK = 1 << 13, 1 << 18  # samples; on a CPU, their values in all views stay in the cache
_COLOR_WEIGHT, _PROPOSAL_WEIGHT, _DEPTH_WEIGHT = 15.0, 0.2, 0.1


@dataclass(frozen=True)
class FeatureMaps:
    """Each pass has a map [C, h, w] that covers the photo. Colours are over white, and centred on 0."""

    coarse: Tensor  # the colour and learned features
    middle: Tensor  # the same
    fine: Tensor  # the high-pass luminance, the colour and, unless all sources are opaque, alpha


@dataclass(frozen=True)
class _Frame:
    """This is what the passes over one target view share."""

    sources: Sources
    layout: ViewLayout
    bounds: Bounds

    @classmethod
    def of(cls, sources: Sources, camera: Camera, bounds: Bounds) -> "_Frame":
        return cls(sources, ViewLayout.of(sources.cameras, camera, sources.images[0].rgba.device), bounds)

    @property
    def span(self) -> float:
        """The range of inverse depth."""
        return 1 / self.bounds[0] - 1 / self.bounds[1]

    def rays(self, camera: Camera, window: Window, **more: Any) -> TargetRays:
        camera = camera.cut(window)
        pixels = torch.arange(camera.width * camera.height, device=self.layout.cues.device)
        return TargetRays.through(camera, self.bounds, pixels, **more)

    def look_up(self, maps: Sequence[Tensor], target: TargetRays, fractions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For chunks of the rays, yield the maps' values [C, V, S R] at `fractions` [S, R], and who sees them."""
        depths = target.depths(fractions, in_disparity=True)
        size = max(1, (_CPU_CHUNK if depths.device.type == "cpu" else _GPU_CHUNK) // len(depths))
        origin, directions = target.rays.origins[:, :1, None], (target.rays.directions / target.cosines)[:, None]
        for depth, direction in zip(depths.split(size, 1), directions.split(size, 2), strict=True):
            coords, _, inside = project(self.sources.cameras, torch.addcmul(origin, direction, depth))
            seen = inside.flatten(1).float()
            for view, image in enumerate(self.sources.images):
                if image.mask is not None:
                    seen[view] *= sample_planar([image.mask[None]], coords[view : view + 1]).flatten() > 0.99
            yield sample_planar(maps, coords), seen

    def inputs(self, costs: Sequence[Tensor], quantiles: Tensor, fractions: Tensor, density: Tensor) -> Tensor:
        """Join the chunks' `costs` [C, S R] with four channels that say where the samples lie, giving [C + 4, S, R]."""
        steps = self.span / (len(quantiles) * density)
        cues = [
            (quantiles[:, None] - 0.5).expand_as(fractions),
            ((fractions - fractions.mean(0)) * density.mean(0)).tanh(),
        ]
        cues += [0.5 * (each * steps + 0.1).log() for each in (self.layout.nearest, self.layout.median)]  # in pixels
        return torch.cat([_joined(costs, len(quantiles)), torch.stack(cues)])


class IBRNetwork(Network):
    def __init__(
        self, encoder_width: int, features: int, width: int, heads: int, samples: tuple[int, int, int]
    ) -> None:
        """`samples` are those of a ray in each pass. The first is a limit."""
        super().__init__()
        self.encoder = FeatureEncoder(encoder_width, features)
        self.coarse = RayTransformer(4 * NUM_SUBSETS + 4, 1, 2 * width, heads, dilations=(1, 2, 4))
        self.middle = RayTransformer(3 * NUM_SUBSETS + 4, 1, width, heads, dilations=(1, 2, 3))
        outputs = 1 + len(_BLUR_SIZES) + NUM_BLEND_CONTROLS
        self.fine = RayTransformer(3 * NUM_SUBSETS + 4, outputs, width, heads, dilations=(1, 2))
        self._max_planes, self._middle_samples, self._fine_samples = samples

    def encode_image(self, image: PosedImage) -> FeatureMaps:
        color = whole = image.color - 0.5
        if (size := tuple(STRIDE * -(-side // STRIDE) for side in color.shape[1:])) != color.shape[1:]:
            whole = functional.interpolate(color[None], size, mode="bilinear")[0]
        with self.autocast():
            coarse, middle = self.encoder(whole)
        half, luminance = _halved(whole), color.sum(0, keepdim=True)
        fine = torch.cat([luminance - _box_blur(luminance, 5), color, image.rgba[3:]])
        return FeatureMaps(torch.cat([_halved(half), coarse]), torch.cat([half, middle]), fine)

    def encode_scene(self, sources: Sources) -> Sources:
        if torch.stack([each.fine[4].min() for each in sources.features]).min() < 1:
            return sources
        return replace(sources, features=[replace(each, fine=each.fine[:4]) for each in sources.features])

    def render_view(
        self, encoding: Sources, camera: Camera, bounds: Bounds, keeps: Callable[[Tensor], Tensor] | None
    ) -> Iterator[RenderedRays]:
        frame = _Frame.of(encoding, camera, loosened(bounds))
        proposal, reach = self._propose(frame, camera)[1], self.fine.reach + max(_BLUR_SIZES) // 2

        def tile(window: Window) -> Tensor:
            rendered = self._fine_pass(frame, camera, window, proposal, keeps=keeps)[0]
            assert rendered.weights is not None and rendered.depths is not None
            return torch.cat([rendered.rgba.T, rendered.weights, rendered.depths], 1)

        for band in self._bands(tile, camera, self._fine_samples, reach):
            rgba, weights, depths = band.flatten(0, 1).split([4, self._fine_samples, self._fine_samples], 1)
            yield RenderedRays(rgba.T, weights, depths)

    def loss(self, examples: Sequence[Example], rays: int, generator: torch.Generator) -> StepLoss:
        """The fine pass renders one square of each target."""
        losses = [
            self._example_loss(sources, example.targets[0], math.isqrt(max(1, rays // len(examples))), generator)
            for sources, example in zip(self.encode_examples(examples), examples, strict=True)
        ]
        names = dict.fromkeys(name for terms, _ in losses for name in terms)
        terms = {name: sum(own.get(name, 0) for own, _ in losses) / len(losses) for name in names}
        return StepLoss.from_terms(terms, torch.stack([error for _, error in losses]).mean())

    def _example_loss(
        self, sources: Sources, image: PosedImage, side: int, generator: torch.Generator
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The proposals learn from the exact depth if there is any, and else from the fine pass's weights."""
        camera, frame = image.camera, _Frame.of(sources, image.camera, image.bounds)
        shares = torch.rand(2, generator=generator, device=image.rgba.device).tolist()
        left, top = (
            round(share * max(n - side, 0)) for share, n in zip(shares, (camera.width, camera.height), strict=True)
        )
        window = left, top, min(left + side, camera.width), min(top + side, camera.height)
        proposed = self._propose(frame, camera)
        rendered, fractions = self._fine_pass(frame, camera, window, proposed[1], generator=generator)
        assert rendered.weights is not None
        error = color_error(rendered, image.cut(window), torch.arange(fractions.shape[1], device=fractions.device))
        terms, weights = {"color": _COLOR_WEIGHT * (error + 1e-5).sqrt()}, rendered.weights.T
        if image.depth is not None:
            exact = ((1 / image.bounds[0] - 1 / image.depth) / frame.span).clamp(0, 1)
            misses = (fractions - exact[top : window[3], left : window[2]].flatten()) * frame.span * frame.layout.median
            terms["depth"] = -_DEPTH_WEIGHT * ((weights / (1 + (2 * misses).square())).sum(0) + 0.01).log().mean()
            window, fractions = (0, 0, camera.width, camera.height), exact.view(1, -1)
            weights = (image.depth > 0).view(1, -1)
        for name, proposal in zip(("coarse", "middle"), proposed, strict=True):
            if proposal.requires_grad:
                histograms = proposals.upsampled(proposal, camera, window)
                terms[name] = _PROPOSAL_WEIGHT * proposals.cross_entropy(histograms, fractions, weights.detach())
        return terms, error.detach()

    def _propose(self, frame: _Frame, camera: Camera) -> tuple[Tensor, Tensor]:
        """Return the coarse and the middle proposal. Their grids are no finer than the sources' features."""
        zoom = min(1, max(each.fx for each in frame.sources.cameras) / camera.fx)
        planes = min(max(math.ceil(frame.layout.median * frame.span / _PLANE_SPACING), _MIN_PLANES), self._max_planes)
        grid = camera.scaled(zoom / STRIDE)
        tile = partial(self._coarse_pass, frame, grid, planes)
        coarse = torch.cat([*self._bands(tile, grid, planes, self.coarse.reach)])
        grid = camera.scaled(zoom / 2)
        tile = partial(self._middle_pass, frame, grid, coarse)
        return coarse, torch.cat([*self._bands(tile, grid, self._middle_samples, self.middle.reach)])

    def _bands(self, tile: Callable[[Window], Tensor], camera: Camera, samples: int, reach: int) -> Iterator[Tensor]:
        """Yield the picture in bands [rows, W, C], from a pass that gives a window's values [R, C].

        Tiles bound the pass's memory. They overlap by as far as one ray's result reaches, and so leave no seams.
        """
        most = _CPU_TILE if self.fine.head.weight.device.type == "cpu" else _GPU_TILE
        side = max(2 * reach, math.isqrt(most // samples))

        def kept(x: int, y: int) -> Tensor:
            left, top = max(x - reach, 0), max(y - reach, 0)
            right, bottom = min(x + side + reach, camera.width), min(y + side + reach, camera.height)
            return tile((left, top, right, bottom)).unflatten(0, (bottom - top, -1))[y - top :, x - left :][
                :side, :side
            ]

        for y in range(0, camera.height, side):
            yield torch.cat([kept(x, y) for x in range(0, camera.width, side)], 1)

    def _coarse_pass(self, frame: _Frame, camera: Camera, planes: int, window: Window) -> Tensor:
        target = frame.rays(camera, window)
        fractions = target.stratified(planes).T
        found = frame.look_up([each.coarse for each in frame.sources.features], target, fractions)
        costs = [frame.layout.costs([values[:3], *values[3:].tensor_split(2)], seen) for values, seen in found]
        inputs = frame.inputs(costs, fractions[:, 0], fractions, torch.ones_like(fractions))
        with self.autocast():
            logits = self.coarse(inputs, target.camera.height)[0]
        return (_LOGIT_SCALE * logits).softmax(0).T

    def _middle_pass(self, frame: _Frame, camera: Camera, coarse: Tensor, window: Window) -> Tensor:
        target = frame.rays(camera, window)
        histograms = proposals.tempered(proposals.upsampled(coarse.detach(), camera, window))
        quantiles = target.stratified(self._middle_samples)[0]
        fractions, density = proposals.sample(histograms, quantiles)
        found = frame.look_up([each.middle for each in frame.sources.features], target, fractions)
        costs = [frame.layout.costs([values[:3], values[3:]], seen) for values, seen in found]
        with self.autocast():
            logits = self.middle(frame.inputs(costs, quantiles, fractions, density), target.camera.height)[0]
        return proposals.reweighted(histograms, _LOGIT_SCALE * logits)

    def _fine_pass(
        self, frame: _Frame, camera: Camera, window: Window, proposal: Tensor, **rays: Any
    ) -> tuple[RenderedRays, Tensor]:
        """Render a window, whose `rays` have these fields of `Rays`. Also return the samples' fractions [S, R]."""
        target = frame.rays(camera, window, **rays)
        # All rays share their quantiles, so that a convolution meets the same surface in neighbouring rays.
        quantiles = target.stratified(self._fine_samples)[0]
        histograms = proposals.tempered(proposals.upsampled(proposal.detach(), camera, window))
        fractions, density = proposals.sample(histograms, quantiles)
        costs, shown = [], []
        for values, seen in frame.look_up([each.fine for each in frame.sources.features], target, fractions):
            costs.append(frame.layout.costs([values[:1], values[1:4]], seen))
            shown.append((values[1:], seen))
        with self.autocast():
            outputs = self.fine(frame.inputs(costs, quantiles, fractions, density), target.camera.height)
        logits, amounts, controls = outputs.split([1, len(_BLUR_SIZES), NUM_BLEND_CONTROLS])
        chunks = zip(shown, controls.split(costs[0].shape[1] // len(quantiles), 2), strict=True)
        colors = _joined([frame.layout.blend(*views, own.flatten(1)) for views, own in chunks], len(quantiles))
        shares, depths = (_LOGIT_SCALE * logits[0]).softmax(0), target.depths(fractions, in_disparity=True).T
        opacity = colors[3] if len(colors) == 4 else torch.ones_like(shares)
        premultiplied = (colors[:3] + (opacity - 0.5)).permute(2, 1, 0)
        rendered = composite(target, depths, alphas_of(shares).T.contiguous(), premultiplied)
        assert rendered.weights is not None
        weights = rendered.weights * opacity.T
        rgba = plain = torch.cat([rendered.rgba[:3], weights.sum(1)[None]]).view(4, target.camera.height, -1)
        # An unsharp mask of either sign undoes the blur of interpolation, or softens a pixel that is in doubt.
        for amount, size in zip((amounts * shares).sum(1), _BLUR_SIZES, strict=True):
            rgba = rgba + amount.view(plain.shape[1:]) * (_box_blur(plain, size) - plain)
        return RenderedRays(rgba.flatten(1), weights, depths), fractions


def loosened(bounds: Bounds) -> Bounds:
    """A capture's bounds come from sparse points, which miss the tips of thin things."""
    return 0.88 * bounds[0], 1.2 * bounds[1]


def alphas_of(shares: Tensor) -> Tensor:
    """Return the alphas [S, R] that composite, front to back, to `shares` [S, R], which sum to 1."""
    return shares / shares.flip(0).cumsum(0).flip(0).clamp(min=1e-12)


def _joined(chunks: Sequence[Tensor], samples: int) -> Tensor:
    """Join chunks [C, S R] of the rays into [C, S, R]."""
    return torch.cat([each.unflatten(1, (samples, -1)) for each in chunks], 2)


def _halved(image: Tensor) -> Tensor:
    rows = image[:, ::2] + image[:, 1::2]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def _box_blur(image: Tensor, size: int) -> Tensor:
    """Blur an `image` [C, H, W]. Sums of shifted copies are several times as fast as torch's pooling."""
    padded = functional.pad(image, [size // 2] * 4, "replicate")
    rows = reduce(torch.add, (padded.narrow(1, shift, image.shape[1]) for shift in range(size)))
    return reduce(torch.add, (rows.narrow(2, shift, image.shape[2]) for shift in range(size))) / size**2
