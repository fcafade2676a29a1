"""These test the parts that trainers share: named loss terms, optimizer groups and recovery from a lack of memory."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from nvs.distributed import SINGLE_PROCESS
from nvs.models.method import StepLoss
from nvs.models.oom import halve_rays, try_to_grow
from nvs.models.optimizer import Optimizer, ParamGroup


def two_parameters():
    module = nn.ParameterDict({"table": torch.zeros(16, 2), "head": torch.zeros(16)})
    return module, Optimizer(module, [ParamGroup(["table"], 0.5, sparse=True), ParamGroup(["head"], 0.05)])


def test_loss_terms_are_summed_in_their_order_and_logged_without_their_graph():
    x = torch.ones((), requires_grad=True)
    loss = StepLoss.from_terms({"large": 1e8 * x, "off": 0.0, "opposite": -1e8 * x, "small": x}, x.detach())
    assert loss.total.item() == 1 and loss.total.requires_grad  # from the right, float32 would give 0
    assert {name: term.item() for name, term in loss.terms.items()} == {"large": 1e8, "opposite": -1e8, "small": 1}
    assert not any(term.requires_grad for term in loss.terms.values())


def test_each_group_moves_at_its_own_learning_rate():
    module, optimizer = two_parameters()
    (module["table"].sum() + module["head"].sum()).backward()
    optimizer.step(0.1)
    assert module["head"][0] < 0 and module["table"][0, 0].item() == pytest.approx(10 * module["head"][0].item())


@pytest.mark.parametrize("names", [["table"], ["table", "head", "head"], ["table", "head", "other"]])
def test_every_parameter_must_be_in_one_group(names):
    with pytest.raises(ValueError, match="exactly one group"):
        Optimizer(two_parameters()[0], [ParamGroup(names, 0.1)])


@pytest.mark.parametrize("fits", [True, False])
def test_growth_that_does_not_fit_is_undone(fits):
    module, optimizer = two_parameters()
    small = module["table"]

    def grow():
        module["table"] = torch.zeros(32, 2)
        if not fits:
            raise torch.OutOfMemoryError

    assert try_to_grow(grow, lambda: module.update({"table": small}), optimizer, SINGLE_PROCESS) == fits
    assert len(module["table"]) == optimizer.moments["table"].shape[1] == (32 if fits else 16)


def test_rays_are_halved_down_to_their_minimum_and_the_unfinished_batch_is_dropped():
    module, optimizer = two_parameters()
    module["head"].sum().backward()
    assert [halve_rays(rays, 256, optimizer, Mock())[0] for rays in (1000, 300)] == [500, 256]
    assert not module["head"].grad.any()
    with pytest.raises(MemoryError):
        halve_rays(256, 256, optimizer, Mock())
