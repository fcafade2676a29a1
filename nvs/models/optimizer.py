"""Adam (Kingma and Ba 2015) and RMSProp, which skip untouched entries, and Muon for a network's matrices."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.distributed import Communicator
from nvs.kernels.ops.adam import sparse_adam_step
from nvs.kernels.ops.rmsprop import sparse_rmsprop_step
from nvs.models.muon import muon_step


@dataclass(frozen=True)
class ParamGroup:
    names: Collection[str]  # as in `named_parameters`; a growing grid replaces its tensors, but keeps their names
    lr: float
    weight_decay: float = 0.0
    sparse: bool = False  # whether they are large tables [rows, C], of which ranks exchange only the touched rows
    rmsprop: bool = False  # whether they are hash tables that take RMSProp's step, not Adam's
    muon: bool = False  # whether they are matrices or convolutions that take Muon's step


class Optimizer:
    """Gradients live as long as the parameters: backward passes add to them, and a step clears them."""

    def __init__(self, module: nn.Module, groups: Sequence[ParamGroup]) -> None:
        if sorted(name for group in groups for name in group.names) != sorted(dict(module.named_parameters())):
            raise ValueError("every parameter must be in exactly one group")
        self._module, self._parameters = module, dict[str, Tensor]()
        self._groups = {name: group for group in groups for name in group.names}
        self.moments: dict[str, Tensor] = {}  # Adam's two [2, ...], Muon's one [1, ...], or RMSProp's [entries]
        self.adopt()

    def adopt(self) -> None:
        """Give zero gradients and moments to the parameters that are new, or have been replaced."""
        for name, values in self._module.named_parameters():
            if self._parameters.get(name) is not values:
                values.grad = torch.zeros_like(values)
                group = self._groups[name]
                shape = (len(values),) if group.rmsprop else (1 if group.muon else 2, *values.shape)
                self.moments[name], self._parameters[name] = values.new_zeros(shape), values

    def all_reduce_grads(self, comm: Communicator, steps: int) -> None:
        """Make the gradients the mean over a batch of `steps`, on all ranks."""
        dense = [grad_of(values) for name, values in self._parameters.items() if not self._groups[name].sparse]
        sparse = [grad_of(values) for name, values in self._parameters.items() if self._groups[name].sparse]
        comm.all_reduce(dense, sparse)
        for grad in dense + sparse if steps > 1 else ():
            grad.div_(steps)

    def step(self, lr_scale: float) -> None:
        for name, values in self._parameters.items():
            group, moments = self._groups[name], self.moments[name]
            if group.rmsprop:
                sparse_rmsprop_step(values, grad_of(values), moments, group.lr * lr_scale, group.weight_decay)
            elif group.muon:
                muon_step(values, grad_of(values), moments[0], group.lr * lr_scale, group.weight_decay)
            else:
                sparse_adam_step(
                    values, grad_of(values), moments[0], moments[1], group.lr * lr_scale, group.weight_decay
                )

    def zero_grad(self) -> None:
        for values in self._parameters.values():
            grad_of(values).zero_()


def grad_of(values: Tensor) -> Tensor:
    assert values.grad is not None
    return values.grad
