"""A WGAN with a gradient penalty trains under Lightning, with its critic and generator compiled by the callback."""

import lightning.pytorch as pl
import pytest
import thunder
import torch
from torch import nn

from tests.helpers import ROUNDED, assert_same
from tests.integrations.test_lightning import QUIET
from thunder_amp.lightning import ThunderAMP

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")


class WGAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.losses = False, []
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 36), nn.Tanh())
        self.critic = nn.Sequential(
            *(nn.Unflatten(1, (1, 6, 6)), nn.Conv2d(1, 4, 3), nn.LeakyReLU(0.2, inplace=True), nn.Dropout(0.2)),
            *(nn.Flatten(), nn.Linear(64, 8), nn.SiLU(), nn.Linear(8, 1)),
        )

    def training_step(self, real):
        fake = self.generator(torch.randn(len(real), 4))
        mixed = torch.lerp(real, fake.detach().float(), torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        distance = self.critic(fake.detach()).float().mean() - self.critic(real).float().mean()
        self.update(0, distance + 10 * (slope.norm(dim=1) - 1).square().mean())
        self.update(1, -self.critic(fake).float().mean())

    def update(self, index, loss):
        optimizer = self.optimizers()[index]
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.losses.append(loss.detach())

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (self.critic, self.generator)]


@pytest.mark.parametrize("executors", [["torch"], pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", ROUNDED)])
def test_it_has_eagers_losses(precision, tolerance, executors):
    losses = []
    for callbacks in ([], [ThunderAMP(executors=executors)]):
        torch.manual_seed(0)
        model, data = WGAN(), torch.utils.data.DataLoader(torch.randn(96, 36).tanh(), batch_size=8)
        pl.Trainer(accelerator="cpu", max_epochs=1, precision=precision, callbacks=callbacks, **QUIET).fit(model, data)
        losses.append(torch.stack(model.losses))
    assert_same(losses[1], losses[0], tolerance)
    assert losses[0][-2] < losses[0][0] / 2  # only the penalty's own gradient can have brought that about
    assert thunder.cache_hits(model.critic) > 40
