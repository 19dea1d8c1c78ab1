"""Small federations whose answers are known, and ways to watch and disturb them."""

from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from fedcv.testing.toy import ToyData, ToyModel


class Quadratic(LightningModule):
    """A sample (a, b) has the loss Σ a (w − b)² / 2, and so the gradient a (w − b)."""

    def __init__(self, start=(0.0,), lr=0.1, optimizer=torch.optim.SGD, **options):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(start, dtype=torch.float32))
        self.make_optimizer = lambda parameters: optimizer(parameters, lr=lr, **options)

    def training_step(self, batch, batch_idx):
        curvature, target = batch
        return (curvature * (self.w - target) ** 2).sum(1).mean() / 2

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Quadratics(fedcv.FederatedDataModule):
    """Client i has sizes[i] copies of the sample (curvatures[i], targets[i])."""

    def __init__(self, targets, curvatures=None, sizes=None, batch_size=1000):
        super().__init__()
        self.targets = torch.as_tensor(targets, dtype=torch.float32).reshape(len(targets), -1)
        curvatures = torch.ones_like(self.targets) if curvatures is None else curvatures
        self.curvatures = torch.as_tensor(curvatures, dtype=torch.float32).reshape(self.targets.shape)
        self.sizes, self.batch_size = sizes or [1] * len(targets), batch_size

    def sites(self):
        return [
            fedcv.Site(f"client {i}", DataLoader(TensorDataset(a.expand(n, -1), b.expand(n, -1)), self.batch_size), n)
            for i, (a, b, n) in enumerate(zip(self.curvatures, self.targets, self.sizes, strict=True))
        ]

    def optimum(self, weighted=True):
        weights = self.curvatures * (torch.tensor(self.sizes)[:, None] if weighted else 1)
        return (weights * self.targets).sum(0) / weights.sum(0)


@dataclass
class Sent:
    exchange: str
    round: int
    site: int
    message: dict
    reply: dict


class Tapped(fedcv.Trainer):
    """Records what crosses the link. ``tamper(sent)`` may edit a reply on its way, or return False to lose it."""

    def __init__(self, tamper=None, **options):
        super().__init__(**{"enable_progress_bar": False, "accelerator": "cpu", **options})
        self.tamper, self.sent = tamper, []

    def _connect(self, local):
        self.local, self.settle = local, local.settle
        return self

    def deliver(self, call, messages):
        for site, message in messages:
            ((_, reply),) = self.local.deliver(call, [(site, message)])
            self.sent.append(Sent(call.exchange, call.round, site, message, reply))
            if self.tamper is None or call.exchange != "train" or self.tamper(self.sent[-1]) is not False:
                yield site, reply

    def trained(self, round=None):
        return [sent for sent in self.sent if sent.exchange == "train" and round in (None, sent.round)]

    def state(self, client_id):
        return self.local.states.get(client_id)


def fit(model=None, data=None, ckpt_path=None, **options):
    """Train, by default the toy federation. The trainer that comes back has the ``model`` and the ``summary``."""
    trainer = Tapped(**{"rounds": 2, **options})
    trainer.model = ToyModel() if model is None else model
    trainer.summary = trainer.fit(trainer.model, ToyData() if data is None else data, ckpt_path)
    return trainer


def shallow(model):
    """A toy model with three of its twelve blocks, which keeps each kind of layer and trains in half the time."""
    model.blocks = nn.Sequential(*model.blocks[4:7])
    return model


def unreliable(sent):
    """Loses some replies, and ruins others."""
    fate = (sent.round + 2 * sent.site) % 5
    if fate == 1:
        sent.reply["update"].popitem()
    return fate != 0


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)
