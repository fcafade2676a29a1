import json

import numpy as np

from nvs.formats.cameras.colmap import CAMERA_MODELS
from nvs.geometry.lens import Lens
from tests.capture.datasets import ask_pycolmap


def test_every_colmap_lens_projects_as_in_colmap():
    generator = np.random.default_rng(0)
    plane = np.vstack([generator.uniform(-0.8, 0.8, (30, 2)), [0, 0]])
    coefficients = {model: generator.uniform(0.01, 0.1, count).tolist() for model, (_, count) in CAMERA_MODELS.items()}
    parameters = {model: [500] * CAMERA_MODELS[model][0] + [310, 250, *coefficients[model]] for model in CAMERA_MODELS}
    code = """
rays, answer = np.array([[x, y, 1] for x, y in json.loads(sys.argv[2])]), []
for model, params in json.loads(sys.argv[1]).items():
    camera = pycolmap.Camera(model=model, width=640, height=480, params=params)
    answer.append([int(camera.model), camera.img_from_cam(rays).tolist()])
"""
    truth = ask_pycolmap(code, json.dumps(parameters), plane.tolist())
    for number, model in enumerate(CAMERA_MODELS):
        lens = Lens(model, 640, 480, 500, 500, 310, 250, tuple(coefficients[model]))
        assert truth[number][0] == number
        np.testing.assert_allclose(lens.pixels(plane), truth[number][1], atol=1e-4, err_msg=model)


def test_nerfstudios_k4_is_the_next_term_of_the_polynomial():
    lens = Lens("POLYNOMIAL", 10, 10, 1, 1, 0, 0, (0, 0, 0, 0, 0.5, 0.25))
    np.testing.assert_allclose(lens.pixels(np.array([2.0, 0])), (2 * (1 + 0.5 * 2**6 + 0.25 * 2**8), 0))
