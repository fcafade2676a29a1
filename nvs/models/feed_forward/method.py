"""The base class of feed-forward methods, and their one trainer, which both pretrains and tunes on a project."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nvs.distributed import Communicator
from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.models.feed_forward.model import NETWORK, FeedForwardModel, NetworkModel, PhotoScene
from nvs.models.feed_forward.network import Network
from nvs.models.feed_forward.scenes import Example, PosedScene, SceneSupply, nearest_views
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import Batch, Method, Step, StepLoss, TrainingSet, Traits
from nvs.models.muon import is_hidden_matrix
from nvs.models.oom import halve_rays
from nvs.models.optimizer import Optimizer, ParamGroup
from nvs.models.settings import setting

_MOMENTS, _RAYS = "moments.", "rays"  # the names of the trainer's own state; the first is a prefix
_MIN_RAYS = 32


@dataclass(frozen=True)
class FeedForwardMethod(Method):
    """A subclass gives `make_network`. The settings that shape the network are declared as `fixed`."""

    traits: ClassVar[Traits] = Traits(is_pretrained=True)

    num_sources: int = setting(3, "[1, 64]", "The most photos that one view is rendered from.")
    max_size: int = setting(1024, "[16, 8192]", "The longest side of the source photos. Larger ones are shrunk.")
    max_photos: int = setting(200, "[3, 10000]", "The most photos that the model keeps.")
    examples_per_step: int = setting(1, "[1, 1024]", "The examples of a training step, each from its own scene.")
    rays_per_step: int = setting(512, "[1, 1048576]", "The target pixels of a training step, over all its examples.")
    lr: float = setting(1e-3, "(0, 1]", "Adam's peak learning rate in pretraining.")
    tuning_lr: float = setting(3e-4, "(0, 1]", "The same in tuning on a project.")
    warmup: float = setting(0.02, "[0, 1)", "The share of the budget over which the learning rate rises to its peak.")
    final_lr_scale: float = setting(0.03, "[0, 1]", "The share of its peak that it then falls to, along a cosine.")
    max_grad_norm: float = setting(1.0, "(0, 1e9]", "A longer gradient is scaled down to this length.")
    muon: bool = setting(False, None, "Whether Muon trains the hidden layers' matrices, at Adam's learning rate.")
    weight_decay: float = setting(0.0, "[0, 10]", "The decoupled weight decay of those matrices.")
    mixed_precision: bool = setting(True, None, "Whether layers multiply in bfloat16, on a device that is quick at it.")

    def make_network(self) -> Network:
        """Return the network with random weights, on the default device. Its `state_dict` must hold all its tensors."""
        raise NotImplementedError

    def initialize(self, network: Network) -> None:
        """Prepare a new network for pretraining from scratch, such as by loading a backbone."""

    def choose_sources(self, scene: PosedScene, camera: Camera) -> list[int]:
        """Return the photos that a view is rendered from: the nearest, in the scene's order."""
        return sorted(nearest_views(scene, camera)[: self.num_sources])

    def draw_example(self, scene: PosedScene, rng: np.random.Generator) -> Example:
        """Take a random target, and the photos nearest to it as its sources."""
        target = int(rng.integers(len(scene.cameras)))
        others = [index for index in nearest_views(scene, scene.cameras[target]) if index != target]
        return Example.of(scene, others[: self.num_sources], [target])

    def draw_examples(self, scenes: Sequence[PosedScene], rng: np.random.Generator) -> list[Example]:
        """Return a step's examples. A network that stacks them overrides this, to give all as many sources."""
        return [self.draw_example(scene, rng) for scene in scenes]

    def draw_tuning_examples(self, scene: PhotoScene, rng: np.random.Generator) -> list[Example]:
        """Return a step's examples from a project's photos. By default they are drawn as in pretraining."""
        return self.draw_examples([scene] * self.examples_per_step, rng)

    def lr_scales(self) -> dict[str, float]:
        """Return factors on the learning rate, by the start of the parameters' names."""
        return {}

    def start_pretraining(
        self, supply: SceneSupply, device: torch.device, seed: int, tensors: dict[str, Tensor] | None
    ) -> "FeedForwardTrainer":
        """Begin afresh, or from `tensors`: earlier weights, or a trainer's state."""

        def draw(step: Step) -> list[Example]:
            count = self.examples_per_step
            return self.draw_examples([supply(step.number * count + index) for index in range(count)], step.rng)

        model = NetworkModel(self.load_network(tensors, seed).to(device))
        return FeedForwardTrainer(self, model, draw, self.lr, tensors or {})

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> "FeedForwardTrainer":
        """Of the `parent` tensors, only the network's are used."""
        if len(data.photos) < (fewest := self.traits.min_sources):
            raise NvsError(f"{self.name} needs {fewest} source photos or more, and has {len(data.photos)}.")
        extent = SceneExtent.estimate(data, seed)
        scene = PhotoScene.of(data, extent, extent.rig.keep_most_varied(self.max_photos), self.max_size)
        return self._tuning(self._model(self.load_network(parent, seed).to(data.device), scene), {})

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> "FeedForwardTrainer":
        return self._tuning(self.load(state), state)

    def _tuning(self, model: FeedForwardModel, state: dict[str, Tensor]) -> "FeedForwardTrainer":
        return FeedForwardTrainer(
            self, model, lambda step: self.draw_tuning_examples(model.scene, step.rng), self.tuning_lr, state
        )

    def load(self, tensors: dict[str, Tensor]) -> FeedForwardModel:
        return self._model(self.load_network(tensors).to(tensors["cameras"].device), PhotoScene.from_tensors(tensors))

    def _model(self, network: Network, scene: PhotoScene) -> FeedForwardModel:
        return FeedForwardModel(network, scene, self.choose_sources, 2 * self.num_sources, self.traits.has_geometry)

    def load_network(self, tensors: dict[str, Tensor] | None, seed: int = 0) -> Network:
        """Return it on the CPU, new if there are no `tensors`. This raises ValueError if they are another network's."""
        if tensors is None:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(seed)
                self.initialize(network := self.make_network())
        else:
            # On the meta device it takes no memory, however large a damaged file's settings make it.
            with torch.device("meta"), _SkipInitialization():
                network = self.make_network()
            weights = {
                name.removeprefix(NETWORK): each.to("cpu", torch.float32, copy=True)
                for name, each in tensors.items()
                if name.startswith(NETWORK)
            }
            try:
                network.load_state_dict(weights, assign=True)
            except RuntimeError as error:
                raise ValueError("the weights do not fit the network's settings") from error
        network.mixed_precision = self.mixed_precision
        return network


class _SkipInitialization(TorchFunctionMode):
    """On the meta device these operations change nothing, yet make torch import its compiler, which takes a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.normal_, Tensor.mul_) else func(*args, **(kwargs or {}))


class FeedForwardTrainer:
    def __init__(
        self,
        method: FeedForwardMethod,
        model: NetworkModel,
        draw: Callable[[Step], list[Example]],
        lr: float,
        state: dict[str, Tensor],
    ) -> None:
        """`draw` gives a step's examples. The optimizer goes on from `state`, if that is a trainer's."""
        self.model, self._method, self._draw = model, method, draw
        scales, groups = method.lr_scales(), []
        for name, values in model.network.named_parameters():
            scale = math.prod(factor for start, factor in scales.items() if name.startswith(start))
            scale *= values.requires_grad  # so that a frozen matrix does not decay
            hidden = is_hidden_matrix(values)
            groups.append(ParamGroup([name], lr * scale, method.weight_decay * hidden, muon=method.muon and hidden))
        self._optimizer, self._rays = Optimizer(model.network, groups), method.rays_per_step
        if _RAYS in state:
            self._rays = int(state[_RAYS])
            for name, moments in self._optimizer.moments.items():
                moments.copy_(state[_MOMENTS + name])

    def prepare(self, batch: Batch) -> None:
        self.model.clear_cache()

    def loss(self, step: Step) -> StepLoss:
        device = self.model.device
        examples = [example.to(device) for example in self._draw(step)]
        generator = torch.Generator(device).manual_seed(int(step.rng.integers(2**63)))
        return self.model.network.loss(examples, self._rays, generator)

    def apply_gradients(self, batch: Batch) -> None:
        method, fraction = self._method, batch.first.fraction
        self._optimizer.all_reduce_grads(batch.comm, len(batch.steps))
        nn.utils.clip_grad_norm_(self.model.network.parameters(), method.max_grad_norm)
        rise = min(1, 0.01 + fraction / method.warmup) if method.warmup else 1
        fall = method.final_lr_scale + (1 - method.final_lr_scale) * (1 + math.cos(math.pi * fraction)) / 2
        with self.model.network.autocast():  # for Muon's matrix products
            self._optimizer.step(rise * fall)

    def recover_from_oom(self, comm: Communicator) -> str:
        self._rays, note = halve_rays(self._rays, _MIN_RAYS, self._optimizer)
        return note

    def summary(self) -> dict[str, int]:
        counts = {"parameters": sum(values.numel() for values in self.model.network.parameters())}
        return counts | ({"photos": len(self.model.scene.cameras)} if isinstance(self.model, FeedForwardModel) else {})

    def state(self) -> dict[str, Tensor]:
        moments = {_MOMENTS + name: values for name, values in self._optimizer.moments.items()}
        return self.model.tensors() | moments | {_RAYS: torch.tensor(self._rays, device="cpu")}
