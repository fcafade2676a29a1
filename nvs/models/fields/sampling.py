"""What a field knows of its sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from nvs.models.fields.density import Density
from nvs.models.learning import Batch
from nvs.models.rays import Rays, Samples


@dataclass(frozen=True)
class Sampling:
    samples: Samples
    starts: Tensor  # see nvs.kernels.field_layout
    penalty: Callable[[Tensor], Tensor]  # from the samples' weights [N] to the sampler's own loss, summed over rays
    effort: int  # the number of samples that this costs as much as, in training
    # The colours and alphas [4, R] of coarser renderings that must match the photos too, each with its loss's weight.
    drafts: Sequence[tuple[float, Tensor]] = ()


class Sampler(Protocol):
    def __call__(self, rays: Rays, density: Density, jitter: Tensor) -> Sampling:
        """`jitter` [R], from 0 to 1, shifts each ray's samples: at random in training, else by one half."""
        ...

    def covers(self, points: Tensor) -> Tensor:
        """bool [N]: whether `points` [3, N] of the stage can be sampled. Elsewhere the density is untrained."""
        ...

    def prepare(self, batch: Batch, density: Density) -> None:
        """Get ready for a batch of training, in the same way on every rank."""
        ...
