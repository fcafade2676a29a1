"""These compare each splat kernel with its reference on any device. The GPU check runs them without pytest."""

import math
from dataclasses import replace

import torch
from scipy.spatial.transform import Rotation

from nvs.kernels import splat_layout as layout
from nvs.kernels.ops.exposure import apply_exposure
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.normal_consistency import normal_consistency_loss
from nvs.kernels.ops.patch_ncc import pack_mipmaps, patch_ncc
from nvs.kernels.ops.projection import project_splats, zero_moments
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.ops.tsdf import integrate_tsdf
from tests.kernels import reference

BACKGROUND = (0.2, 0.9, 0.5)


def random_scene(seed, count=96, width=45, height=38, size=0.12):
    """(table, pose, lens), on the CPU. Splats lie all round the camera, many in view; the lens is off centre."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, layout.ROWS, generator=generator)
    pose = torch.eye(4)
    pose[:3, :3] = reference.rotation_matrices(torch.randn(1, 4, generator=generator))[0]
    pose[:3, 3] = torch.randn(3, generator=generator)
    rows[:, :3] = (rows[:, :3] * torch.tensor([0.9, 0.9, 1.3]) - torch.tensor([0, 0, 2.5])) @ pose[:3, :3].T + pose[
        :3, 3
    ]
    rows[:, 3:6] = rows[:, 3:6] * 0.9 + math.log(size)
    rows[:, 10] = rows[:, 10] * 2.5 + 1
    rows[:, 14:] *= 0.3
    table = rows.view(-1, layout.BLOCK, layout.ROWS).transpose(1, 2).contiguous()
    pinhole = 0.9 * width, 1.1 * width, 0.4 * width, 0.65 * height
    return table, pose, layout.Intrinsics(*pinhole, width, height, 0.2, layout.PIXEL_VARIANCE / (1 + seed % 3))


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected, tolerance=2e-4):
    """Relative to each value, or to the typical one where that is larger."""
    expected = expected.detach().double()
    typical = expected.square().mean().sqrt().item()
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected, rtol=tolerance, atol=tolerance * typical + 1e-12
    )


def leaf(tensor, device):
    return tensor.detach().clone().to(device).requires_grad_()


def random_motion(seed):
    """It shifts and smears the splats of `random_scene` by a pixel or two."""
    motion = noise(15, seed=seed) * torch.tensor([1.0] * 6 + [0.01] * 6 + [0.05] * 3)
    motion[14] = 4e-4
    return motion


def compare_projection(device, seed, degree, moves=False):
    table, pose, lens = random_scene(seed)
    motion = random_motion(seed)
    our_motion, true_motion = (leaf(motion, device), leaf(motion.double(), "cpu")) if moves else (None, None)
    our_table, our_pose = leaf(table, device), leaf(pose, device)
    true_table, true_pose = leaf(table.double(), "cpu"), leaf(pose.double(), "cpu")
    projected = project_splats(our_table, our_pose, lens, degree, motion=our_motion)
    records, depths = reference.project(true_table, true_pose, lens, degree, true_motion)
    in_front = depths > lens.near
    left, top, right, bottom = projected.boxes.cpu()[:, :, None, None]
    seen = right.flatten() > 0
    assert 20 < seen.sum() < len(seen)
    assert not (seen & ~in_front).any()
    assert not projected.boxes.cpu()[:, ~seen].any()
    for field in range(layout.RECORD):
        assert_close(projected.records.cpu()[seen, field], records[seen, field])
    assert_close(projected.depths.cpu()[seen], depths[seen])

    x, y = torch.arange(lens.width), torch.arange(lens.height)[:, None]
    boxed = (x >= left) & (x < right) & (y >= top) & (y < bottom)
    reached = (reference.powers(records, lens.width, lens.height) > layout.LOG_MIN_ALPHA + 1e-3) & in_front[
        :, None, None
    ]
    assert not (reached & ~boxed).any()
    assert boxed.sum() < 2.5 * reached.sum()

    d_records = noise(*records.shape, seed=seed)
    projected.records.backward(torch.where(seen[:, None], d_records, math.nan).to(device))
    records.backward(d_records.double() * seen[:, None])
    for row in range(layout.ROWS):
        assert_close(our_table.grad[:, row], true_table.grad[:, row], 1e-3)
    assert_close(our_pose.grad, true_pose.grad, 1e-3)
    if moves:
        for part in (slice(0, 6), slice(6, 12), slice(12, 14), slice(14, 15)):
            assert_close(our_motion.grad[part], true_motion.grad[part], 1e-3)


def compare_adam(device, seed, degree, kept=layout.MOMENT_ROWS):
    """The step inside the backward pass is Adam's on the gradient that the plain pass gives, where there is one.

    SH terms beyond the `kept` rows of moments take no momentum, and the second moment of their constant term. With
    an odd `degree`, positions step along the splat's axes, and further along the longer ones.
    """
    table, pose, lens = random_scene(seed)
    d_records = noise(len(table) * layout.BLOCK, layout.RECORD, seed=seed)
    d_records[::3] = 0
    plain = leaf(table, device)
    project_splats(plain, pose.to(device), lens, degree).records.backward(d_records.to(device))
    own_axes = float(degree % 2)
    gradient = _along_splat_axes(table, plain.grad.cpu().double()) if own_axes else plain.grad.cpu().double()

    first, second = noise(len(table), kept, 16, seed=1), noise(len(table), kept, 16, seed=2).square()
    lrs, options = (
        layout.LearningRates(0.01, 0.02, 0.03, 0.04, 0.05, 0.06),
        layout.AdamOptions(0.7, 0.8, own_axes),
    )
    update = layout.AdamUpdate(first.clone().to(device), second.clone().to(device), lrs, 0.0, options)
    stepped = leaf(table, device)
    project_splats(stepped, pose.to(device), lens, degree, update).records.backward(d_records.to(device))

    active = torch.arange(layout.ROWS)[:, None] < layout.SH + 3 * (degree + 1) ** 2
    moved = gradient.any(1, keepdim=True) & active
    new_first, new_second = 0.7 * first + 0.3 * gradient[:, :kept], 0.8 * second + 0.2 * gradient[:, :kept] ** 2
    lr = torch.tensor(lrs).repeat_interleave(torch.tensor([3, 3, 4, 1, 3, 45]))[:, None].repeat(len(table), 1, 16)
    lr[:, :3] *= (table[:, :3] - pose[:3, 3:]).norm(dim=1, keepdim=True)
    assert stepped.grad is None
    assert moved.any()
    assert_close(update.exp_avg, torch.where(moved[:, :kept], new_first, first), 1e-5)
    assert_close(update.exp_avg_sq, torch.where(moved[:, :kept], new_second, second), 1e-5)
    shared = new_second[:, layout.SH : layout.SH + 3].repeat(1, (layout.ROWS - kept) // 3, 1)
    direction = torch.cat([new_first / new_second.sqrt(), 2 * gradient[:, kept:] / shared.sqrt()], 1)
    steps, scales = lr * direction, table[:, 3:6].double().exp()
    if own_axes:
        steps[:, :3] *= ((scales / scales.prod(1, keepdim=True) ** (1 / 3)) ** 0.7).clamp(8**-0.5, 8**0.5)
        steps = _along_splat_axes(table, steps, inverse=True)
    assert_close(stepped, torch.where(moved, table - steps, table), 1e-5)


def _along_splat_axes(table, rows, inverse=False):
    """Return `rows` [blocks, R, BLOCK] with the first three turned from the world's axes to each splat's."""
    quaternions = table[:, 6:10].transpose(1, 2).flatten(0, 1).numpy()
    rotations = Rotation.from_quat(quaternions[:, [1, 2, 3, 0]])
    turned = rotations.apply(rows[:, :3].transpose(1, 2).flatten(0, 1).numpy(), inverse=not inverse)
    return torch.cat([torch.from_numpy(turned).view(len(table), -1, 3).transpose(1, 2), rows[:, 3:]], 1)


def compare_area_gradient(device, seed):
    """The overdraw penalty adds the gradient of the ellipses' areas, at a fixed opacity, by scale and distance."""
    table, pose, lens = random_scene(seed)
    d_records = noise(len(table) * layout.BLOCK, layout.RECORD, seed=seed) * 1e-3
    moments = []
    for area_weight in (0.0, 0.5):
        zeros = zero_moments(table.to(device))
        update = layout.AdamUpdate(zeros, zeros.clone(), layout.LearningRates(*[0.01] * 6), area_weight)
        project_splats(leaf(table, device), pose.to(device), lens, 1, update).records.backward(d_records.to(device))
        moments.append(update.exp_avg.cpu().double())

    true_table = leaf(table.double(), "cpu")
    _, _, a, _, c, log_opacity = reference.project(true_table, pose.double(), lens, 1)[0][:, :6].unbind(1)
    areas = math.pi * (log_opacity.detach() - layout.LOG_MIN_ALPHA) / (a * c)
    large = layout.LARGE_AREA * lens.width * lens.height
    (large * (areas.clamp(min=0) / large).log1p()).sum().backward()
    expected, direction = true_table.grad, torch.nn.functional.normalize(table[:, :3] - pose[:3, 3:], dim=1).double()
    expected[:, :3] = direction * (direction * expected[:, :3]).sum(1, keepdim=True)
    moved = moments[0].any(1, keepdim=True) & (torch.arange(layout.MOMENT_ROWS) < layout.QUATERNION)[:, None]
    assert moved.sum() > 120
    assert_close(moments[1] - moments[0], torch.where(moved, 0.1 * 0.5 * expected[:, : layout.MOMENT_ROWS], 0), 1e-4)


def compare_selection(device, seed):
    picks = torch.randint(7 * layout.BLOCK, (70 * layout.BLOCK,), generator=torch.Generator().manual_seed(seed))
    for rows in (layout.ROWS, layout.MOMENT_ROWS):
        table = noise(7, rows, layout.BLOCK, seed=seed)
        selected = select_splats(table.to(device), picks.to(device)).cpu()
        assert torch.equal(selected.mT.flatten(0, 1), table.mT.flatten(0, 1)[picks])


def compare_binning(device, seed, count=208, width=75, height=70):
    """A tile has, in order, the splats whose boxes overlap it, less any that miss its pixels. Returns how many did."""
    table, pose, lens = random_scene(seed, count, width, height)
    table[1::2, :3] = table[0, :3]  # equal depths
    projected = project_splats(table.to(device), pose.to(device), lens, 0)
    tiles = bin_splats(projected)
    starts, splats = tiles.starts.tolist(), (tiles.splats >> tiles.patch_bits).tolist()
    expected = reference.bin_splats(projected.boxes.cpu(), projected.depths.cpu(), width, height, tiles.size)
    assert any(expected)
    assert starts[0] == 0
    assert len(starts) == len(expected) + 1
    records, columns = projected.records.cpu().double(), -(-width // tiles.size)
    for tile, boxed in enumerate(expected):
        listed = splats[starts[tile] : starts[tile + 1]]
        dropped = set(boxed) - set(listed)
        assert listed == [splat for splat in boxed if splat not in dropped]
        top, left = (tiles.size * place for place in divmod(tile, columns))
        power = reference.powers(records[sorted(dropped)], width, height)[:, top:, left:]
        assert not (power[:, : tiles.size, : tiles.size] >= layout.LOG_MIN_ALPHA).any()
        entries, half = tiles.splats[starts[tile] : starts[tile + 1]].cpu(), tiles.size // 2
        for patch in range(tiles.patch_bits):
            missed = entries[entries >> patch & 1 == 0] >> tiles.patch_bits
            power = reference.powers(records[missed], width, height)
            power = power[:, top + patch // 2 * half :, left + patch % 2 * half :][:, :half, :half]
            assert not (power >= layout.LOG_MIN_ALPHA).any()
    return sum(map(len, expected)) - starts[-1]


def compare_bin_limits(device, count=304):
    """A GPU's lists are the same within any limits that suffice, and empty within those that fall short by one."""
    table, pose, lens = random_scene(1, count)
    projected = project_splats(table.to(device), pose.to(device), lens, 0)
    exact, needed = bin_splats(projected), torch.zeros(2, dtype=torch.int64, device=device)
    boxed = reference.bin_splats(projected.boxes.cpu(), projected.depths.cpu(), lens.width, lens.height, exact.size)
    splats, pairs, kept = int((projected.boxes[2] > 0).sum()), sum(map(len, boxed)), int(exact.starts[-1])
    for spare_splats, spare_pairs in ((0, 0), (300, 700), (-1, 0), (0, -1)):
        tiles = bin_splats(projected, layout.BinLimits(splats + spare_splats, pairs + spare_pairs, needed.zero_()))
        assert needed.tolist() == [splats, pairs]
        if min(spare_splats, spare_pairs) < 0:
            assert not tiles.starts.any()
        else:
            assert torch.equal(tiles.starts, exact.starts) and torch.equal(tiles.splats[:kept], exact.splats[:kept])


def compare_rasterizer(device, seed, geometry, **scene):
    table, pose, lens = random_scene(seed, **scene)
    projected = project_splats(table.to(device), pose.to(device), lens, 1)
    records = leaf(projected.records, device)
    densify_stats = torch.ones(len(records), layout.DENSIFY_STATS, device=device)
    tiles = bin_splats(projected)
    image = rasterize(
        replace(projected, records=records), tiles, BACKGROUND, geometry=geometry, densify_stats=densify_stats
    )

    seen = (projected.boxes[2] > 0).nonzero().flatten().cpu()
    order = seen[projected.depths.cpu()[seen].argsort(stable=True)]
    true_records = leaf(records.cpu()[order].double(), "cpu")
    power = reference.powers(true_records, lens.width, lens.height)
    power.retain_grad()
    true_image, weight = reference.blend(power, true_records, lens, BACKGROUND)
    assert len(image) == (layout.ALL_CHANNELS if geometry else layout.RGBA_CHANNELS)

    # A pixel that sits on a threshold may round to either side, so those few are left out.
    transmittance = 1 - weight.cumsum(0)
    on_threshold = (power - layout.LOG_MIN_ALPHA).abs() < 1e-4
    on_threshold |= ((transmittance / layout.MIN_TRANSMITTANCE - 1).abs() < 3e-3) | ((transmittance - 0.5).abs() < 1e-5)
    clear = ~on_threshold.any(0)
    assert clear.double().mean() > 0.9
    for channel in range(len(image)):
        assert_close(image[channel].cpu() * clear, true_image[channel] * clear)

    d_image = noise(*image.shape, seed=seed) * clear
    image.backward(d_image.to(device))
    true_image[: len(image)].backward(d_image.double())
    for field in range(layout.RECORD):
        assert_close(records.grad.cpu()[order, field], true_records.grad[:, field], 2e-3)

    added = densify_stats.cpu() - 1
    abs_grad = (power.grad.abs() / math.log(2) * (true_records[:, 5, None, None] - power)).sum((1, 2))
    assert_close(added[order, layout.ABS_GRAD], abs_grad, 2e-3)
    assert_close(added[order, layout.WEIGHT_SUM], weight.sum((1, 2)), 2e-3)
    assert (added[order, layout.VIEW_COUNT] != weight.any((1, 2)).float()).sum() <= len(order) // 100
    assert not added[projected.boxes[2].cpu() == 0].any()


def compare_loss(device, seed, width, height, alpha, masked):
    generator = torch.Generator().manual_seed(seed)
    photo = torch.randint(256, (4 if alpha else 3, height, width), generator=generator, dtype=torch.uint8)
    mask = torch.rand(height, width, generator=generator) > 0.3 if masked else None
    image = torch.cat([photo[:3] / 255, torch.ones(1, height, width)]) + 0.2 * noise(4, height, width, seed=seed)
    ours, theirs = leaf(image, device), leaf(image.double(), "cpu")
    loss, error = photometric_loss(ours, photo.to(device), mask if mask is None else mask.to(device), BACKGROUND, 0.3)
    true_loss, true_error = reference.photometric_loss(theirs[:3], photo, mask, BACKGROUND, 0.3)
    assert_close(loss, true_loss, 1e-5)
    assert_close(error, true_error, 1e-5)
    factor = 1 + seed % 2
    (loss * factor).backward()
    (true_loss * factor).backward()
    assert_close(ours.grad, theirs.grad)


def compare_exposure(device, seed, width, height):
    """An odd width has a map of gains."""
    coeffs = torch.cat([0.3 * noise(5, seed=seed + 1), torch.tensor([0.3, -0.1, 0.04])])
    inputs = (
        noise(4, height, width, seed=seed).sigmoid(),
        coeffs,
        0.1 * noise(height, width, seed=seed + 4) * (width % 2),
    )
    radii, weights = noise(height, width, seed=seed + 2).sigmoid(), noise(3, height, width, seed=seed + 3)
    ours, theirs = [leaf(each, device) for each in inputs], [leaf(each.double(), "cpu") for each in inputs]
    color = apply_exposure(*ours[:2], radii.to(device), BACKGROUND, ours[2] if width % 2 else None)
    truth = reference.expose(*theirs, radii, BACKGROUND)
    assert_close(color, truth)
    (color * weights.to(device)).sum().backward()
    (truth * weights).sum().backward()
    for our, their in zip(ours[: 2 + width % 2], theirs, strict=False):
        assert_close(our.grad, their.grad)


def compare_consistency(device, seed, width, height):
    lens, config = (
        layout.Intrinsics(40, 50, 0.3 * width, 0.6 * height, width, height, 0),
        layout.NormalConsistency(0.7, 0.3),
    )
    image = noise(layout.ALL_CHANNELS, height, width, seed=seed)
    image[3] = (image[3] + 1.5).sigmoid()
    image[4], image[8] = image[3] * (0.4 + 0.02 * image[4]), 0.4 + 0.02 * image[8]
    image[8, :, width // 2 :] *= 3  # an outline
    ours, theirs, weights = leaf(image, device), leaf(image.double(), "cpu"), 1e-3 * noise(4, height, width)
    (color, loss), truth = (
        normal_consistency_loss(ours, lens, config),
        reference.consistency_loss(theirs, lens, config),
    )
    assert_close(loss, truth)
    (3 * loss + (color * weights.to(device)).sum()).backward()
    (3 * truth + (theirs[:4] * weights).sum()).backward()
    for channel in range(layout.ALL_CHANNELS):
        assert_close(ours.grad[channel], theirs.grad[channel], 1e-3)


def compare_patch_scores(device, seed, count):
    """Some patches leave a source, face away from it, lie behind the camera, or have too little disparity."""
    shared = torch.nn.functional.interpolate(noise(1, 1, 8, 12, seed=seed), (32, 48), mode="bicubic")[0, 0]
    images = (128 + 30 * shared + 6 * noise(4, 32, 48, seed=1)).clamp(0, 255).round()
    transfers = torch.eye(3, 4) + noise(3, 3, 4, seed=2) * torch.tensor(
        [[0.1, 0.1, 1, 3], [0.1, 0.1, 1, 3], [1e-3, 1e-3, 0.1, 0.05]]
    )
    sources = torch.cat([transfers.transpose(1, 2).flatten(1), torch.tensor([48, 32, 1.5]).expand(3, 3)], 1)
    pixels = noise(2, count, seed=3).sigmoid() * torch.tensor([[48], [32]])
    planes = noise(2, 3, count, seed=4) * torch.tensor([[0.5], [0.15], [0.15]]) + torch.tensor([[1], [0], [0]])
    packed, order = torch.stack([pack_mipmaps(image, 32, 48) for image in images]), torch.tensor([2, 0, 3, 1])
    spacing = 2 + 3 * (seed % 2)
    ours = patch_ncc(*(part.to(device) for part in (packed, order, sources, pixels, planes)), spacing).cpu()
    for scores, plane in zip(ours, planes.double(), strict=True):
        truth, unclear = reference.patch_scores(images[order], transfers.double(), 1.5, pixels.double(), plane, spacing)
        assert (truth > 0.3).any() and (truth == 0).any()
        assert_close(scores[~unclear], truth[~unclear], 2e-3)


def compare_fusion(device, seed, blocks):
    """Blocks lie all round the camera. Those that are not chosen keep their totals."""
    _, pose, _ = random_scene(seed)
    lens = torch.tensor([[21.0, 0, -15], [0, -19, -11], [0, 0, -1]])
    projection = lens @ pose.inverse()[:3]
    corners = (noise(blocks, 3, seed=seed) * torch.tensor([6, 6, 14]) - torch.tensor([0, 0, 20])) @ pose[:3, :3].T
    depth = torch.where(noise(20, 27, seed=1) > 1.5, 1e9, 24 + 2 * noise(20, 27, seed=2))
    depth = torch.nn.functional.pad(depth, (1,) * 4, value=-1e9)
    confidence, before = (255 * noise(22, 29, seed=3).sigmoid()).byte(), noise(blocks, 2, 512, seed=4)
    chosen, totals = torch.arange(1, blocks), before.clone().to(device)
    maps = depth, confidence, confidence.flip(1).clamp(min=50)
    integrate_tsdf(totals, *(part.to(device) for part in (corners, chosen, projection, *maps)), 3.5, 2e-4)
    points = (corners[1:, None].double() + torch.cartesian_prod(*[torch.arange(8)] * 3)).view(-1, 3)
    radii = points.norm(dim=1)
    expanded, lengths = torch.func.jvp(lambda radius: radius + 2e-4 * radius**3, (radii,), (torch.ones_like(radii),))
    points *= (expanded / radii)[:, None]
    *added, unclear = reference.fuse_depth(points, projection.double(), *maps, 3.5 * lengths)
    assert 0.1 < (added[1] > 0).double().mean() < 0.9 and torch.equal(totals[0].cpu(), before[0])
    for row, truth in enumerate(added):
        assert_close((totals.cpu() - before)[1:, row].flatten()[~unclear], truth[~unclear], 1e-3)


def draw(table, pose, lens, update=None):
    projected = project_splats(table, pose, lens, 3, update)
    return rasterize(projected, bin_splats(projected), BACKGROUND, geometry=True)


def compare_broken_splats(device):
    """Splats with a NaN, an infinity or a zero quaternion vanish, and harm neither the picture nor any gradient."""
    table, pose, lens = random_scene(3, count=160)
    seen = (project_splats(table.to(device), pose.to(device), lens, 3).boxes[2] > 0).nonzero().flatten().tolist()
    broken, hidden = table.clone(), table.clone()
    faults = [(row, value) for row in (0, 2, 3, 5, 7, 10, 11, 58) for value in (math.nan, math.inf, -math.inf)]
    for splat, (row, value) in zip(seen, [*faults, (slice(6, 10), 0.0)], strict=False):
        broken[splat // 16, row, splat % 16] = value
        hidden[splat // 16, layout.OPACITY_LOGIT, splat % 16] = -50
    results = []
    for variant in (broken, hidden):
        our_table, our_pose = leaf(variant, device), leaf(pose, device)
        image = draw(our_table, our_pose, lens)
        image.backward(noise(*image.shape).to(device))
        results.append((image, our_table.grad, our_pose.grad))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected.cpu())


def compare_nothing_in_view(device):
    table, pose, lens = random_scene(0)
    for variant in (table[:0], table.index_fill(1, torch.tensor(layout.OPACITY_LOGIT), -50)):
        our_table = leaf(variant, device)
        image = draw(our_table, pose.to(device), lens)
        image.sum().backward()
        assert_close(image, torch.tensor([*BACKGROUND, 0, 0, 0, 0, 0, 0])[:, None, None].expand(image.shape))
        assert not our_table.grad.any()
