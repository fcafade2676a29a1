"""Every method and export with `--device cuda`, on a mock that enforces CUDA's rules for devices."""

import errno
import json
import shutil
import threading
import time

import pytest
import torch

import nvs
from nvs import progress
from nvs.distributed import SINGLE_PROCESS
from nvs.models.method import StepLoss
from nvs.models.registry import METHODS, make_method
from nvs.models.splats.gpu_steps import ViewCounts
from nvs.project.directory import open_project
from nvs.project.runs import open_run
from nvs.training import checkpoints, loop
from nvs.training.budget import Budget, Elapsed
from nvs.training.camera_opt.optimizer import CameraOptimizer
from nvs.training.logger import TrainLogger
from nvs.training.loop import plan_batch, take_steps
from tests.cli.running import interrupt_training_at
from tests.kernels.gpu.mock_cuda import CUDA, WrongDeviceError, mock_cuda
from tests.kernels.gpu.scenarios import training_set
from tests.support.geometry_losses import geometry_losses
from tests.support.method_projects import method_projects
from tests.support.notes import collected_notes
from tests.support.tiny import FEED_FORWARD, make_tiny

pytest.importorskip("triton", reason="Triton has no build for this system")


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    return method_projects(tmp_path_factory.mktemp("methods"))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda values: values + torch.ones(2),
        lambda values: torch.ones(2)[values.long()],
        lambda values: torch.zeros(()).add_(values.sum()),
        lambda values: values.numpy(),
        lambda values: torch.rand(2, generator=torch.Generator(), device=values.device),
    ],
)
def test_the_mock_refuses_what_cuda_refuses(misuse):
    with mock_cuda(), pytest.raises(WrongDeviceError):
        misuse(torch.ones(2, device=CUDA))


@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda values: values.sum().item(), 1),
        (lambda values: values[values > 0].tolist(), 2),
        (lambda values: values.new_tensor([1, 2]).cpu(), 2),
        (lambda values: values.copy_(torch.ones(2), non_blocking=True), 1),
        (lambda values: values.copy_(torch.ones(2).pin_memory(), non_blocking=True).sum() * 2, 0),
    ],
)
def test_the_mock_counts_waits(use, waits):
    with mock_cuda() as log:
        use(torch.ones(2, device=CUDA))
    assert len(log.waits) == waits


@pytest.mark.parametrize("method", FEED_FORWARD)
def test_a_feed_forward_method_is_pretrained_tuned_and_scored(projects, tmp_path, method):
    project, options = shutil.copytree(projects[1], tmp_path / "project"), {"steps": 1, "device": "cuda"}
    with mock_cuda():
        weights = nvs.pretrain([project], method=method, output=tmp_path / "weights", **options).weights
        assert nvs.train(project=project, weights=weights, holdout=6, **options).device == "cuda:0"
        assert nvs.eval(project=project, device="cuda").psnr > 3


@pytest.mark.parametrize("method", [name for name in METHODS if name not in FEED_FORWARD])
def test_a_method_trains_scores_and_renders(projects, tmp_path, monkeypatch, method):
    options = {
        "project": shutil.copytree(projects[method in ("mpi", "light-field")], tmp_path / "project"),
        "device": "cuda",
    }
    size = {"size": "small"} if method != "splat" and METHODS[method].traits.takes_steps else {}
    if size:
        make_tiny(monkeypatch, method)
    with mock_cuda() as log:
        assert nvs.train(method=method, steps=4, **size, **options).device == "cuda:0"
        assert nvs.eval(**options).psnr > 3
        assert nvs.render(frames=1, size=(16, 12), channel="normal", output=tmp_path / "frames", **options).frames == 1
    assert log.launches


@pytest.mark.parametrize(("method", "steps"), [("splat", 60), ("field", 30)])
def test_corrections_and_exports(projects, tmp_path, monkeypatch, method, steps):
    options = {"project": shutil.copytree(projects[0], tmp_path / "project"), "device": "cuda"}
    size = {"size": "small"} if method == "field" else {}
    if size:
        make_tiny(monkeypatch, method)
    with mock_cuda():
        first = nvs.train(method=method, steps=steps, refine_poses=True, appearance=True, **size, **options)
        nvs.train(from_run=first.run, steps=4, batch=2, settings=geometry_losses(method), **options)
        assert nvs.eval(**options).psnr > 10
        for channel in ("rgb", "depth", "raw-depth", "alpha"):
            assert nvs.render(frames=1, channel=channel, output=tmp_path / channel, **options).frames == 1
        assert nvs.export_points(resolution=32, **options).points > 100
        for mesher in ("tsdf", "marching-cubes"):
            output = tmp_path / f"{mesher}.glb"
            assert nvs.export_mesh(method=mesher, resolution=32, output=output, **options).faces > 100
        if method == "splat":
            splats = nvs.export_splats(project=options["project"]).output
            assert nvs.render(splats, frames=1, size=(16, 12), output=tmp_path / "file", device="cuda").frames == 1


def test_between_densifications_splat_steps_never_wait_and_launch_the_same(projects):
    with mock_cuda() as log:
        data = training_set(projects[0], CUDA)
        trainer, launches = make_method("splat").updated({"densify_rounds": 0}).start(data, 0, None), set()
        trainer.gpu_steps.graphs.disable()
        for number in range(24):  # The first step counts pairs. Each photo is shrunk at its first use.
            log.clear()
            take_steps(trainer, plan_batch(0, 40 + number, 0.4, len(data.photos)))
            assert not (number and log.waits)
            if number >= len(data.photos):
                launches.add(tuple(log.launches))
    assert len(launches) == 2  # with and without geometry


def test_correcting_the_cameras_of_splats_never_waits(projects, tmp_path, monkeypatch):
    project, step, waits = shutil.copytree(projects[0], tmp_path / "project"), CameraOptimizer.step, []

    def counted(self, batch):
        log.clear()
        step(self, batch)
        waits.extend(log.waits)

    cameras = json.loads((project / "transforms.json").read_text())
    cameras["frames"] = [frame | {"camera_twist": [0.5] * 6} for frame in cameras["frames"]]
    (project / "transforms.json").write_text(json.dumps(cameras))
    monkeypatch.setattr(CameraOptimizer, "step", counted)
    with mock_cuda() as log:
        name = nvs.train(project=project, steps=12, refine_poses=True, appearance=True, device="cuda").run
    fitted = open_run(open_project(project), name).corrections
    assert not waits and all(any(each.any() for each in part.values()) for part in (fitted.twists, fitted.log_gains))
    assert any((motion[:6] != 0.5).all() for motion in fitted.motions.values())


def test_a_gpu_gets_its_default_budget_in_steps(projects, tmp_path, monkeypatch):
    interrupt_training_at(monkeypatch, 0)
    project = shutil.copytree(projects[0], tmp_path / "project")
    with mock_cuda():
        on_gpu = nvs.train(project=project, device="cuda").run
    runs = [open_run(open_project(project), name) for name in (on_gpu, nvs.train(project=project, device="cpu").run)]
    assert [(run.config.steps, run.config.seconds is None) for run in runs] == [(15_000, True), (None, False)]


def test_checkpoints_are_written_beside_training_and_never_overtake_the_last_save(projects, tmp_path, monkeypatch):
    saves, save_file = [], checkpoints.save_file

    def saving(tensors, path, metadata):
        is_main = threading.current_thread() is threading.main_thread()
        time.sleep(0 if is_main else 0.1)
        if "spent" in tensors:
            saves.append((int(tensors["spent"][0]), is_main))
            if len(saves) == 1:
                raise OSError(errno.ENOSPC, "No space left")
        save_file(tensors, path, metadata)

    monkeypatch.setattr(checkpoints, "save_file", saving)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    project = shutil.copytree(projects[0], tmp_path / "project")
    with mock_cuda(), collected_notes() as notes:
        result = nvs.train(project=project, steps=3, device="cuda")
    assert saves == [(1, False), (2, False), (3, False)]
    assert sum("without this checkpoint" in note for note in notes) == 1
    run = open_run(open_project(project), result.run)
    assert run.finished and not run.state_path.exists()


def test_graphs_give_way_before_splats_do_when_memory_runs_out(projects):
    with mock_cuda():
        trainer = make_method("splat").updated({"max_splats": 2000}).start(training_set(projects[0], CUDA), 0, None)
        for _ in range(3):
            trainer.gpu_steps.graphs.run("step", torch.neg, [torch.ones(1, device=CUDA)], [])
        counts = [trainer.summary()["splats"]]
        for _ in range(2):
            trainer.recover_from_oom(SINGLE_PROCESS)
            counts.append(trainer.summary()["splats"])
    assert counts[0] == counts[1] > counts[2]


def test_graphs_give_way_before_a_fields_rays_do(projects):
    with mock_cuda():
        trainer = make_method("field").updated({"table_size": 4096}).start(training_set(projects[0], CUDA), 0, None)
        for _ in range(3):
            trainer.graphs.run("step", torch.neg, [torch.ones(1, device=CUDA)], [])
        trainer.num_rays, counts = 4096, []
        unfinished = trainer.model.color_head.weights.grad.fill_(1)
        for _ in range(2):
            trainer.recover_from_oom(SINGLE_PROCESS)
            counts.append(trainer.num_rays)
            assert not (unfinished.any() or trainer.graphs.enabled)
    assert counts == [4096, 2048]


def test_a_field_takes_the_same_rays_whether_or_not_graphs_work(projects):
    """Each rank gives up graphs by itself, and all must go on with the same number."""
    counts, settings = [], {"table_size": 4096, "samples_per_step": 3000}
    for enabled in (True, False):
        with mock_cuda():
            data = training_set(projects[1], CUDA)
            trainer = make_method("field").updated(settings).start(data, 0, None)
            trainer.graphs.enabled = enabled
            take_steps(trainer, plan_batch(0, 0, 0.0, len(data.photos)))
            counts.append(trainer.num_rays)
    assert counts == [384, 384]  # 4 x 3000 samples, at 28 a ray, are 428 rays before rounding


def test_a_step_that_overflowed_is_not_logged(tmp_path):
    with progress.task("Training") as task:
        logger = TrainLogger(tmp_path / "log.jsonl", Budget(2, None), Elapsed(2), task)
        logger.add([StepLoss(torch.tensor(0.5), torch.tensor(error)) for error in (-1.0, 0.01)])
        logger.report({})
    assert logger.psnr == pytest.approx(20) and not logger.skipped_in_a_row


def test_small_views_get_small_buffers_and_all_have_a_margin():
    with mock_cuda():
        counts, needs = ViewCounts(4, CUDA), [(1000, 9000), (300, 2000), (100, 700)]
        for view, needed in enumerate(needs):
            counts.limits(view, 5000).needed.copy_(torch.tensor(needed))
            counts.record(view)
        assert counts.make_room() and not counts.make_room()
        limits = [counts.limits(view, 5000) for view in range(4)]
    for limit, (splats, pairs) in zip(limits, [*needs, needs[0]], strict=True):  # The last has never been counted.
        assert limit.splats > 1.2 * splats and limit.pairs > 1.2 * pairs
    assert limits[0].pairs > limits[1].pairs > limits[2].pairs
