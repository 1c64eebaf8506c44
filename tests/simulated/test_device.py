"""The simulated device refuses what a GPU refuses, and sees what makes a GPU's host wait."""

import pytest
import torch

from diffattn.extend import constant
from tests.simulated import device
from tests.simulated.device import NAME, Simulated

ON_HOST = torch.ones(3, 4)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + ON_HOST,
        lambda x: torch.cat([x, ON_HOST]),
        lambda x: x @ ON_HOST.T,
        lambda x: x.numpy(),
        lambda x: ON_HOST[x[0].long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.randn(2, device=NAME, generator=torch.Generator()),
        lambda x: torch.where(ON_HOST > 0, x, x),
        lambda x: ON_HOST.clone().add_(x),
        lambda x: x.long() @ x.long().T,
        lambda x: constant(1.0, x.device, torch.float64),
    ],
)
def test_a_mistake_is_refused(mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device|GPU"):
        mistake(ON_HOST.to(NAME))


@pytest.mark.parametrize("held_on", ["cpu", "meta"])
@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[[0]],
        lambda x: x[x > 0],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.arange(2).float().to(x.device),
        lambda x: x[torch.arange(1)],
    ],
)
def test_each_kind_of_wait_is_seen(wait, held_on):
    with device.counting() as work:
        wait(Simulated(ON_HOST.to(held_on)))
    assert work.waits.total() == 1


def test_it_computes_and_differentiates_without_waiting():
    x = torch.randn(3, 4).to(NAME).requires_grad_()
    with device.counting() as work:
        loss = (x * torch.tensor(2.0)).T.square().sum()
    loss.backward()
    assert (work.launches.total(), work.waits.total()) == (3, 0)
    torch.testing.assert_close(x.grad.cpu(), 8 * x.detach().cpu())
