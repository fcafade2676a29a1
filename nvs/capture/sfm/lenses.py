"""Judging and refining the lenses of a model."""

import copy

import numpy as np
import pycolmap

from nvs.capture.sfm_job import JobPicture

_RICHER_MODELS = {"SIMPLE_RADIAL": "RADIAL", "SIMPLE_RADIAL_FISHEYE": "RADIAL_FISHEYE"}
_MOST_DRIFT = 0.1
_PICTURES_FOR_A_FULL_LENS = 8


def drifted(model: pycolmap.Reconstruction, pictures: list[JobPicture]) -> bool:
    """Whether a focal length is far from EXIF's. Either that is wrong, or a flat scene leaves the length open."""
    stated = {each.name: each.focal for each in pictures if each.optics != "equirectangular"}
    images = [model.image(image_id) for image_id in model.reg_image_ids()]
    ratios = [image.camera.mean_focal_length() / focal for image in images if (focal := stated.get(image.name))]
    return any(abs(np.log(ratio)) > _MOST_DRIFT for ratio in ratios)


def is_as_good(model: pycolmap.Reconstruction, rival: pycolmap.Reconstruction) -> bool:
    for each in (model, rival):
        each.update_point_3d_errors()
    return bool(
        model.num_reg_images() >= rival.num_reg_images()
        and model.compute_num_observations() > 0.97 * rival.compute_num_observations()
        and model.compute_mean_reprojection_error() < 1.1 * rival.compute_mean_reprojection_error()
    )


def refined(model: pycolmap.Reconstruction, threads: int) -> pycolmap.Reconstruction:
    """Free the principal point and more distortion for lenses that took many pictures, if that explains them better."""
    model.update_point_3d_errors()
    richer, config = copy.deepcopy(model), pycolmap.BundleAdjustmentConfig()
    for image_id in richer.reg_image_ids():
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    users = [richer.image(image_id).camera_id for image_id in richer.reg_image_ids()]
    freed = []
    for camera_id in set(users):
        camera = richer.camera(camera_id)
        if users.count(camera_id) < _PICTURES_FOR_A_FULL_LENS or camera.model.name not in _RICHER_MODELS:
            config.set_constant_cam_intrinsics(camera_id)
        else:
            camera.model, camera.params = (
                pycolmap.CameraModelId(_RICHER_MODELS[camera.model.name]),
                [*camera.params, 0.0],
            )
            freed.append(camera)
    if not freed:
        return model
    options = pycolmap.BundleAdjustmentOptions(refine_principal_point=True, print_summary=False)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.SOFT_L1
    options.ceres.loss_function_scale = 0.5
    solver = options.ceres.solver_options
    solver.num_threads, solver.max_num_iterations, solver.function_tolerance = threads, 30, 1e-6
    pycolmap.create_default_bundle_adjuster(options, config, richer).solve()
    richer.update_point_3d_errors()
    centred = all(
        np.hypot(each.principal_point_x - each.width / 2, each.principal_point_y - each.height / 2)
        < 0.03 * max(each.width, each.height)
        for each in freed
    )
    return (
        richer
        if centred and richer.compute_mean_reprojection_error() < model.compute_mean_reprojection_error()
        else model
    )
