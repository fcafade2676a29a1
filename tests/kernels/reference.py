"""These are slow float64 references for the kernels. They share no formula with them, and autograd differentiates."""

import math

import torch
from torch.nn import functional

from nvs.kernels import splat_layout as layout


def rows_of(table):
    """[blocks, ROWS, BLOCK] to [splats, ROWS]."""
    return table.transpose(1, 2).reshape(-1, layout.ROWS)


def real_harmonics(direction):
    """[N, 3] to [N, 16], by the recurrence for Legendre functions, with the Condon-Shortley phase."""
    x, y, z = direction.unbind(1)
    terms = {}
    for m in range(4):
        turn = torch.complex(x, y) ** m if m else torch.complex(torch.ones_like(x), torch.zeros_like(x))
        older, legendre = 0, (-1) ** m * math.prod(range(1, 2 * m, 2))
        for band in range(m, 4):
            norm = math.sqrt((2 * band + 1) / (4 * math.pi) * math.factorial(band - m) / math.factorial(band + m))
            if m:
                terms[band, -m] = math.sqrt(2) * norm * legendre * turn.imag
            terms[band, m] = (math.sqrt(2) if m else 1) * norm * legendre * turn.real
            older, legendre = legendre, ((2 * band + 1) * z * legendre - (band + m) * older) / (band - m + 1)
    return torch.stack([terms[key] for key in sorted(terms)], 1)


def rotation_matrices(quaternions):
    unit = functional.normalize(quaternions, dim=1)
    real, imaginary = unit[:, :1, None], unit[:, None, 1:].expand(-1, 3, -1)
    basis = torch.eye(3, dtype=unit.dtype).expand(len(unit), 3, 3)
    turned = torch.linalg.cross(imaginary, basis)
    return (basis + 2 * real * turned + 2 * torch.linalg.cross(imaginary, turned)).mT


def project(table, pose, lens, degree, motion=None):
    """The records [splats, RECORD], and the depths of the splats' centres."""
    rows = rows_of(table)
    position, scale = rows[:, :3], rows[:, 3:6].exp()
    to_camera = (pose[:3, :3] * torch.tensor([1.0, -1.0, -1.0])).T  # OpenCV axes
    offset = position - pose[:3, 3]
    x, y, z = (offset @ to_camera.T).unbind(1)
    margin = layout.SLOPE_MARGIN
    slope_x = (x / z).clamp((-margin * lens.width - lens.cx) / lens.fx, ((1 + margin) * lens.width - lens.cx) / lens.fx)
    slope_y = (y / z).clamp(
        (-margin * lens.height - lens.cy) / lens.fy, ((1 + margin) * lens.height - lens.cy) / lens.fy
    )
    zero = torch.zeros_like(z)
    jacobian = torch.stack([lens.fx / z, zero, -lens.fx * slope_x / z, zero, lens.fy / z, -lens.fy * slope_y / z], 1)
    rotation = rotation_matrices(rows[:, 6:10])
    half = jacobian.view(-1, 2, 3) @ to_camera @ (rotation * scale[:, None])
    sharp = half @ half.mT
    blurred = sharp + lens.filter_variance * torch.eye(2)
    shift = torch.zeros(2)
    if motion is not None:
        shift, smear = swept(torch.stack([slope_x, slope_y], 1).detach(), z.detach(), lens, motion)
        blurred = blurred + smear
    opacity = layout.MAX_OPACITY * rows[:, 10].sigmoid() * (sharp.det() / blurred.det()).sqrt()
    whitening = torch.linalg.cholesky(blurred.inverse() * math.log2(math.e) / 2)

    terms = (degree + 1) ** 2
    basis = real_harmonics(functional.normalize(offset, dim=1))[:, :terms]
    color = (0.5 + (basis[:, :, None] * rows[:, 11:].view(-1, 16, 3)[:, :terms]).sum(1)).clamp(min=0)
    thickness = layout.MIN_THICKNESS * lens.filter_variance * offset.square().sum(1) / (lens.fx * lens.fy)
    covariance = (rotation * scale[:, None] ** 2) @ rotation.mT + thickness[:, None, None] * torch.eye(3)
    normal = -functional.normalize(torch.linalg.solve(covariance, offset), dim=1, eps=0)
    plane = torch.cat([-1 / (normal * offset).sum(1, keepdim=True), normal @ pose[:3, :3]], 1)
    centre = [lens.fx * x / z + lens.cx + shift[..., 0], lens.fy * y / z + lens.cy + shift[..., 1]]
    ellipse = torch.stack([*centre, whitening[:, 0, 0], whitening[:, 1, 0], whitening[:, 1, 1], opacity.log2()], 1)
    return torch.cat([ellipse, color, plane, torch.zeros_like(normal)], 1), z


def swept(plane, depths, lens, motion):
    """The shifts [N, 2] and added covariances [N, 2, 2] of points at `plane` [N, 2], by differences of projections."""
    points = torch.cat([plane, torch.ones_like(plane[:, :1])], 1) * torch.tensor([1, -1, -1]) * depths[:, None]

    def flow(twist, step=1e-6):
        moved = step * (torch.linalg.cross(twist[None, :3], points) + twist[3:])
        after, before = (each[:, :2] / each[:, 2:] for each in (points - moved, points + moved))
        return (after - before) / (2 * step) * torch.tensor([-lens.fx, lens.fy])

    velocity = flow(motion[:6])
    shift = flow(motion[6:12]) + velocity * (plane @ motion[12:14])[:, None]
    return shift, motion[14] * velocity[:, :, None] * velocity[:, None]


def powers(records, width, height):
    """log2 of every splat's alpha at every pixel: [splats, height, width]."""
    x, y, a, b, c, log_opacity = records[:, :6, None, None].unbind(1)
    dx, dy = torch.arange(width) + 0.5 - x, torch.arange(height)[:, None] + 0.5 - y
    return log_opacity - (a * dx + b * dy) ** 2 - (c * dy) ** 2


def bin_splats(boxes, depths, width, height, size):
    """For each tile, the list of its splats."""
    left, top, right, bottom = boxes
    order = depths.nan_to_num().argsort(stable=True)
    return [
        order[((left < x + size) & (right > x) & (top < y + size) & (bottom > y))[order]].tolist()
        for y in range(0, height, size)
        for x in range(0, width, size)
    ]


def rays(lens):
    """[3, height, width] in the camera's axes, each as far as depth 1."""
    y, x = torch.meshgrid(torch.arange(lens.height) + 0.5, torch.arange(lens.width) + 0.5, indexing="ij")
    return torch.stack([(x - lens.cx) / lens.fx, (lens.cy - y) / lens.fy, -torch.ones_like(x)]).double()


def blend(power, records, lens, background):
    """Return the whole image, and the weights [splats, height, width]. The splats must be in order of depth."""
    alpha = torch.where(power >= layout.LOG_MIN_ALPHA, power.exp2(), 0)
    after = (1 - alpha).cumprod(0)
    before = after / (1 - alpha)
    weight = torch.where(before > layout.MIN_TRANSMITTANCE, alpha * before, 0)
    coverage = weight.sum(0, keepdim=True)
    normals = records[:, layout.NORMAL : layout.NORMAL + 3]
    inv_depth = -torch.einsum("nc,chw->nhw", normals, rays(lens)) * records[:, layout.INV_DISTANCE, None, None]
    color = torch.einsum("nhw,nc->chw", weight, records[:, layout.COLOR : layout.COLOR + 3])
    color = color + (1 - coverage) * torch.tensor(background, dtype=torch.float64)[:, None, None]
    mean, median = ((shares * inv_depth).sum(0, keepdim=True) for shares in (weight, (before > 0.5) & (after <= 0.5)))
    return torch.cat([color, coverage, mean, torch.einsum("nhw,nc->chw", weight, normals), median]), weight


def photometric_loss(color, photo, mask, background, ssim_weight):
    wanted = photo.double() / 255
    if len(photo) == 4:
        wanted = wanted[:3] * wanted[3] + torch.tensor(background, dtype=torch.float64)[:, None, None] * (1 - wanted[3])
    x, y = (color, wanted) if mask is None else (color * mask, wanted * mask)
    bell = torch.exp(-(torch.arange(-5, 6, dtype=torch.float64) ** 2) / (2 * 1.5**2))
    window = torch.outer(bell, bell) / bell.sum() ** 2

    def mean(values):
        return functional.conv2d(values[:, None], window[None, None], padding=5)[:, 0]

    mean_x, mean_y = mean(x), mean(y)
    variances, covariance = mean(x * x) - mean_x**2 + mean(y * y) - mean_y**2, mean(x * y) - mean_x * mean_y
    ssim = (
        (2 * mean_x * mean_y + 1e-4) * (2 * covariance + 9e-4) / ((mean_x**2 + mean_y**2 + 1e-4) * (variances + 9e-4))
    )
    return (1 - ssim_weight) * (x - y).abs().mean() + ssim_weight * (1 - ssim.mean()), (x - y).square().mean()


def expose(image, coeffs, gain_map, squared_radii, background):
    behind = (1 - image[3]) * image.new_tensor(background)[:, None, None]
    log_gains = coeffs[:3, None, None] + coeffs[3] * squared_radii + coeffs[4] * squared_radii**2
    scene, factor, (shoulder, curvature, black) = image[:3] - behind, (log_gains + gain_map).exp(), coeffs[5:]
    light = factor * scene / (1 - shoulder * scene)  # Reinhard's curve is undone, and applied again after the factor.
    toned = light / (1 + (shoulder + curvature / factor) * light)
    color = behind + toned + black * image[3]
    return color + (color.clamp(max=1) - color).detach()


def consistency_loss(image, lens, config):
    alpha, total, normals, median = image[3], image[4], image[5:8], image[8]
    mean = total / alpha
    inv_depth = torch.lerp(mean, median, config.median_share)
    x, y, _ = rays(lens)[:, 1:-1, 1:-1]
    by_x = (inv_depth[1:-1, 2:] - inv_depth[1:-1, :-2]) / 2 * lens.fx
    by_y = (inv_depth[:-2, 1:-1] - inv_depth[2:, 1:-1]) / 2 * lens.fy
    # The surface is ray / inv_depth, and these are its tangents, less a common factor.
    here, ray = inv_depth[1:-1, 1:-1], torch.stack([x, y, -torch.ones_like(x)])
    along_x, along_y = (torch.eye(3)[axis, :, None, None] * here - ray * by for axis, by in enumerate((by_x, by_y)))
    facing = functional.normalize(torch.linalg.cross(along_x, along_y, dim=0), dim=0)
    solid = alpha > 0.5
    counts = solid[1:-1, 1:-1] & solid[1:-1, 2:] & solid[1:-1, :-2] & solid[2:, 1:-1] & solid[:-2, 1:-1]
    counts &= (facing * ray).sum(0).abs() > 0.1
    disagreement = (alpha[1:-1, 1:-1] - (facing * normals[:, 1:-1, 1:-1]).sum(0))[counts].sum()
    return config.weight * disagreement / alpha.numel()


def patch_scores(images, transfers, least_disparity, pixels, planes, spacing):
    """Scores [N] of planes [3, N] in images[0], and which are too near a threshold to compare."""
    size = torch.tensor(images[0].shape[::-1])
    offsets = spacing * (torch.cartesian_prod(torch.arange(5), torch.arange(5)).T - 2.0).double()[..., None]

    def warp(transfer, shift, depth_factor=1):
        inv_depth = (planes[0] + planes[1] * shift[0] + planes[2] * shift[1]) * depth_factor
        x, y, z = torch.tensordot(
            transfer, torch.stack([*(pixels[i] + shift[i] for i in (0, 1)), inv_depth * 0 + 1, inv_depth]), 1
        )
        return torch.stack([x / z, y / z], -1)

    def sample(image, places, levels):
        mipmaps = [functional.avg_pool2d(image[None, None].double(), 2**level).round() for level in range(5)]
        values = [
            functional.grid_sample(each, 2 * places[None] / size - 1, "bilinear", "border", False) for each in mipmaps
        ]
        return torch.cat(values)[:, 0].gather(0, levels.floor().clamp(0, 4).long().expand(1, *places.shape[:2]))[0]

    own = sample(images[0], (pixels[:, None] + offsets).permute(1, 2, 0), torch.tensor(math.log2(spacing) - 0.5))
    weights = (-(own - own[12]).abs() / 20).exp()
    weights /= weights.sum(0)

    def normalized(values):
        centered = values - (weights * values).sum(0)
        return centered / ((weights * centered**2).sum(0) + 0.5).sqrt()

    scores, unclear = [torch.zeros_like(pixels[0])] * 2, torch.zeros_like(pixels[0], dtype=torch.bool)
    for image, transfer in zip(images[1:], transfers, strict=True):
        center = warp(transfer, (0, 0))
        area = torch.stack([warp(transfer, step) - center for step in ((1e-6, 0), (0, 1e-6))], -1).det() * 1e12
        disparity = (warp(transfer, (0, 0), 1 + 1e-6) - center).norm(dim=1) * 1e6
        levels = (area.abs() * spacing**2).log2() / 2 - 0.5
        usable = ((center > 0) & (center < size)).all(1) & (area > 0) & (disparity > least_disparity) & (planes[0] > 0)
        scores.append(
            (weights * normalized(own) * normalized(sample(image, warp(transfer, offsets), levels))).sum(0) * usable
        )
        unclear |= ((levels - levels.round()).abs() < 1e-3) | ((disparity - least_disparity).abs() < 1e-3)
    best, second = torch.stack(scores).topk(2, dim=0).values
    return 0.6 * best + 0.4 * second, unclear


def fuse_depth(points, projection, depth, confidence, cosines, truncation):
    """For points [N, 3]: weight x distance, the weight, and which of them are too near a threshold to compare."""
    x, y, z = projection[:, :3] @ points.T + projection[:, 3:]
    size = torch.tensor(depth.shape[::-1])
    pixels = torch.stack([x / z, y / z], 1)

    def sample(picture, mode, shift=(0, 0)):
        places = (2 * (pixels + torch.tensor(shift)) / size - 1)[None, None]
        return functional.grid_sample(picture[None, None].double(), places, mode, "border", False).flatten()

    square = torch.stack([sample(depth, "nearest", (dx, dy)) for dx in (-0.5, 0.5) for dy in (-0.5, 0.5)])
    truncation = truncation * 255 / sample(cosines, "nearest")
    smooth = square.amax(0) - square.amin(0) < 2 * truncation
    distance = (torch.where(smooth, sample(depth, "bilinear"), sample(depth, "nearest")) - z) / truncation
    weight = (2 * distance + 2).clamp(0, 1) * sample(confidence, "nearest") * (z > 0)
    return weight * distance.clamp(-1, 1), weight, ((2 * pixels - (2 * pixels).round()).abs() < 1e-3).any(1)
