import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from nvs import progress
from nvs.api.eval import eval
from nvs.api.render import render
from nvs.errors import NvsError
from nvs.synthetic.still_life import still_life
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run, exact_views, serve

MODEL = ExactModel(still_life(backdrop=False))


class Notes(progress.Reporter):
    text = ""

    def note(self, text):
        self.text += text


def test_scores_are_those_of_the_rendered_test_pictures(tmp_path, monkeypatch):
    run = exact_run(MODEL, tmp_path, exact_views(MODEL, tmp_path, 4), held_out=["ring/0.png", "ring/2.png"])
    for module in ("eval", "render"):
        serve(monkeypatch, module, run, MODEL)
    result, folder = eval(), render(path="test").output
    expected = []
    for view in run.held_out_views:
        photo, picture = np.array(Image.open(view.picture_path)) / 255, np.array(Image.open(folder / view.name)) / 255
        photo = photo[..., :3] * photo[..., 3:] + 1 - photo[..., 3:]
        options = {"channel_axis": 2, "data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
        psnr = peak_signal_noise_ratio(photo, picture, data_range=1)
        expected.append((psnr, structural_similarity(photo, picture, **options)))
    np.testing.assert_allclose([(score.psnr, score.ssim) for score in result.per_view], expected)
    np.testing.assert_allclose((result.psnr, result.ssim), np.mean(expected, axis=0))
    stored = json.loads(run.metrics_path.read_text())
    assert (stored["split"], stored["views"], stored["psnr"]) == ("test", 2, result.psnr)
    assert [score["name"] for score in stored["per_view"]] == run.config.held_out
    assert Image.open(result.comparison).width == 3 * 640


def test_training_views_are_scored_with_a_warning_and_masks_count(tmp_path, monkeypatch):
    views = exact_views(MODEL, tmp_path, 2)
    masks = [np.indices((48, 64))[1] < 30, np.zeros((48, 64), bool)]
    for index, mask in enumerate(masks):
        views[index] = replace(views[index], mask_path=tmp_path / f"{index}.png")
        Image.fromarray(mask).save(views[index].mask_path)
    serve(monkeypatch, "eval", exact_run(MODEL, tmp_path, views), MODEL)
    with progress.reporting_to(notes := Notes()):
        result = eval()
    assert (result.split, result.views) == ("train", 1)
    assert "it was trained on" in notes.text and "ring/1.png is not scored" in notes.text

    photo = views[0].read_picture()
    photo[~masks[0]] = (255, 0, 255, 255)
    Image.fromarray(photo).save(views[0].picture_path)
    assert eval().per_view == result.per_view

    Image.fromarray(masks[1]).save(views[0].mask_path)
    with pytest.raises(NvsError, match="all-black mask"):
        eval()


@pytest.mark.parametrize("deleted", [["comparison.png"], ["curves.png"], ["comparison.png", "curves.png"]])
def test_scores_of_the_first_release_are_replaced_though_their_images_were_deleted(tmp_path, monkeypatch, deleted):
    serve(monkeypatch, "eval", exact_run(MODEL, tmp_path, exact_views(MODEL, tmp_path, 1)), MODEL)
    result = eval()
    stored = json.loads(result.metrics.read_text())
    first_release = {key: stored[key] for key in ("split", "psnr", "ssim", "views", "per_view", "fitted")}
    Image.open(result.comparison).convert("RGB").save(result.comparison)
    for name in deleted:
        result.metrics.with_name(name).unlink()

    result.metrics.write_text(json.dumps(first_release | {"psnr": 99.0}, indent=2) + "\n")
    with pytest.raises(NvsError, match="is in the way"):
        eval()
    result.metrics.write_text(json.dumps(first_release, indent=2) + "\n")
    assert eval() == result and json.loads(result.metrics.read_text()) == stored
    assert result.comparison.is_file() and result.curves.is_file()


def test_foreground_psnr_counts_only_the_objects_pixels(tmp_path, monkeypatch):
    views = exact_views(MODEL, tmp_path, 3)
    run = exact_run(MODEL, tmp_path, views)
    Image.open(views[2].picture_path).convert("RGB").save(views[2].picture_path)
    for module in ("eval", "render"):
        serve(monkeypatch, module, run, MODEL)
    result, folder, expected = eval(), render(path="train").output, []
    for view in views[:2]:
        photo, picture = np.array(Image.open(view.picture_path)) / 255, np.array(Image.open(folder / view.name)) / 255
        solid, on_white = photo[..., 3] > 0.5, photo[..., :3] * photo[..., 3:] + 1 - photo[..., 3:]
        assert 0.1 < solid.mean() < 0.9
        expected.append(peak_signal_noise_ratio(on_white[solid], picture[solid], data_range=1))
    assert [score.foreground_psnr for score in result.per_view] == pytest.approx([*expected, None])
    assert result.foreground_psnr == pytest.approx(np.mean(expected))
