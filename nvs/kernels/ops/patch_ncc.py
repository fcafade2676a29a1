"""`patch_ncc` scores hypotheses of a surface's tangent planes by their photo-consistency, for multi-view stereo."""

import torch
from torch import Tensor
from torch.nn import functional

from nvs.kernels.backends import backend_for
from nvs.kernels.formulas.patch_ncc import MAX_LEVEL, SOURCE_FIELDS

MIPMAP_ALIGNMENT = 2**MAX_LEVEL


def pack_mipmaps(grey: Tensor, height: int, width: int) -> Tensor:
    """Return int32 [2 height, width] for an image [H, W] from 0 to 255. The sides are multiples of MIPMAP_ALIGNMENT.

    The image is extended to that size, and each halved copy of it follows below the last. A texel holds the four bytes
    of a 2 x 2 square by rows, so that a bilinear sample takes one load.
    """
    level = functional.pad(grey[None].float(), (0, width - grey.shape[1], 0, height - grey.shape[0]), "replicate")
    packed = torch.zeros(2 * height, width, 4, dtype=torch.uint8, device=grey.device)
    for index in range(MAX_LEVEL + 1):
        level = functional.avg_pool2d(level, 2) if index else level
        padded = functional.pad(level, (0, 1, 0, 1), "replicate")[0].round_().byte()
        square = padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]
        packed[2 * (height - level.shape[1]) :][: level.shape[1], : level.shape[2]] = torch.stack(square, -1)
    return packed.view(torch.int32)[..., 0]


def patch_ncc(
    images: Tensor, indices: Tensor, sources: Tensor, pixels: Tensor, planes: Tensor, spacing: float
) -> Tensor:
    """Return scores [K, N] from 0 to 1: a mean of the two best bilaterally weighted NCCs among the source images.

    images   int32 [views, 2 H, W], each from `pack_mipmaps`.
    indices  int64 [1 + S]: the reference image, and then the sources.
    sources  float32 [S, SOURCE_FIELDS]: the four columns of `Camera.transfer`, the source's own width and height, and
             the disparity against infinity, in its pixels, below which it does not count.
    pixels   float32 [2, N]: the (x, y) of the patches' centers in the reference.
    planes   float32 [K, 3, N]: for each hypothesis, the inverse depth there and its derivatives by x and by y.
    spacing  the reference's pixels from one sample of a patch to the next.
    """
    if images.dtype != torch.int32 or images.shape[1] % (2 * MIPMAP_ALIGNMENT) or images.shape[2] % MIPMAP_ALIGNMENT:
        raise ValueError("the images must come from pack_mipmaps")
    if sources.shape != (len(indices) - 1, SOURCE_FIELDS) or planes.shape[1:] != (3, pixels.shape[1]):
        raise ValueError(f"the sources must be [S, {SOURCE_FIELDS}], and the planes [K, 3, N]")
    sources, pixels, planes = (part.float().contiguous() for part in (sources, pixels, planes))
    return backend_for(images).patch_ncc(images, indices.long().contiguous(), sources, pixels, planes, float(spacing))
