"""Kinds of LightningModule, each with one habit. ``STACKS`` and ``ALONE`` say whether clients may then be stacked."""

import copy
import random
import threading
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim import SGD, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanMetric


class Base(pl.LightningModule):
    """Inputs [B, 6] pass through ``first``, ``middle`` and ``head``. By default the middle is ``layer``."""

    random = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head, self.layer = nn.Linear(6, 6), nn.Linear(6, 3), nn.Identity()
        self.register_buffer("average", torch.zeros(6))
        self.prepare()

    def prepare(self):
        pass

    def middle(self, x):
        return self.layer(x)

    def criterion(self, logits, labels):
        return F.cross_entropy(logits, labels)

    def training_step(self, batch, batch_idx):
        return self.criterion(self.head(self.middle(self.first(batch[0]).tanh())), batch[1])

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)


def kind(layer=None, middle=None, **members):
    """``layer`` makes a layer, and any other function is a method."""
    prepare = members.pop("prepare", Base.prepare)

    def both(self):
        self.layer = layer() if layer else self.layer
        prepare(self)

    return type("Kind", (Base,), {"prepare": both, "middle": middle or Base.middle, **members})


def setting(**makers):
    return lambda self: [setattr(self, name, make(self)) for name, make in makers.items()]


def doing(action):
    """A middle that does something, and passes its input on."""
    return lambda self, x: (action(self, x), self.layer(x))[1]


def words(self, x):
    found = self.layer((x.detach() > 0).long() + 2 * (x.detach().abs() > 0.5))
    return x + (found.mean(1) if found.ndim == 3 else found)


def sequence(self, x):
    found = self.layer(x.view(-1, 3, 2))
    return (found[0] if isinstance(found, tuple) else found).flatten(1)


def image(self, x):
    return self.layer(x.view(-1, 2, 3, 1)).flatten(1)


def linear():
    return nn.Linear(6, 6)


def optimiser(make):
    return kind(configure_optimizers=lambda self: make(self.parameters()))


def scheduled(interval):
    def configure(self):
        optimizer = SGD(self.parameters(), lr=0.2)
        return [optimizer], [{"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.7), "interval": interval}]

    return configure


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class NewReversal(Reversal):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class NeedsClosure(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * loss.detach() * parameter.grad


@dataclass
class Counter:
    count: int = 0


def count_inside(self, x):
    self.counter.count = self.counter.count * (self.global_step > 0) + 1
    return x / self.counter.count


def teach(self, x):
    with torch.no_grad():
        for teacher, student in zip(self.teacher.parameters(), self.layer.parameters(), strict=True):
            teacher.lerp_(student, 0.5)
    return self.layer(x) + self.teacher(x)


def enqueue(self, x):
    at = int(self.pointer)
    self.queue[at] = x.detach().mean(0)
    self.pointer[0] = (at + 1) % 3
    return x + self.queue.clone().sum(0)


def penalise_gradient(self, x):
    (slope,) = torch.autograd.grad(self.head(x).square().sum(), x, create_graph=True)
    return x + 0.1 * slope


def mask_in_place(self, x):
    x = x * 2
    x[x > 1] = 0
    x[:, 0] += 1
    return x.relu_()


def through_a_view(self, x):
    x = x + 0
    x.unfold(1, 2, 2).mul_(2)
    return x


def cached(self, x):
    if self.table is None:
        self.table = torch.arange(6.0) / 6
    return x + self.table


def use_then_replace(self, x):
    scaled = x * (1 + self.average)
    self.average = 0.5 * self.average + x.detach().mean(0)
    return scaled


def halve_rate(self):
    self.optimizers().param_groups[0]["lr"] *= 0.5


def hooked_optimiser(self):
    optimizer = SGD(self.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: self.head.weight.data.clamp_(-0.2, 0.2))
    return optimizer


def sparse_adam(self):
    return torch.optim.SparseAdam(self.layer.parameters(), lr=0.05)


def freeze(self):
    self.first.requires_grad_(False)


STACKS = {
    "plain": Base,
    "tied weights": kind(linear, prepare=lambda self: setattr(self.layer, "weight", self.first.weight)),
    "a layer used twice": kind(middle=lambda self, x: self.first(x)),
    "an unused layer": kind(linear, lambda self, x: x),
    "a frozen layer": kind(prepare=freeze),
    "a closure over self": kind(
        linear, lambda self, x: self.run(x), prepare=setting(run=lambda self: lambda x: self.layer(x))
    ),
    "a lock": kind(prepare=setting(lock=lambda _: threading.Lock())),
    "layers in a list too": kind(linear, lambda s, x: s.all[0](x), prepare=setting(all=lambda self: [self.layer])),
    "a forward hook": kind(prepare=lambda self: self.first.register_forward_hook(lambda _, x, y: y * x[0])),
    "BatchNorm": kind(lambda: nn.BatchNorm1d(6)),
    "BatchNorm without statistics": kind(lambda: nn.BatchNorm1d(6, track_running_stats=False)),
    "BatchNorm in eval mode": kind(lambda: nn.BatchNorm1d(6).eval()),
    "a module in eval mode": kind(lambda: nn.Dropout(0.5), prepare=lambda self: self.eval()),
    "LayerNorm": kind(lambda: nn.LayerNorm(6)),
    "GroupNorm": kind(lambda: nn.GroupNorm(2, 6)),
    "RMSNorm": kind(lambda: nn.RMSNorm(6)),
    "PReLU": kind(lambda: nn.PReLU(6)),
    "Bilinear": kind(lambda: nn.Bilinear(6, 6, 6), lambda self, x: self.layer(x, x)),
    "a convolution": kind(lambda: nn.Conv2d(2, 2, 3, padding=1, groups=2), image),
    "a transposed convolution": kind(lambda: nn.ConvTranspose2d(2, 2, 1), image),
    "pooling": kind(lambda: nn.MaxPool2d(3, 1, 1), image),
    "attention": kind(lambda: nn.TransformerEncoderLayer(2, 2, 4, 0.0, batch_first=True), sequence),
    "a GRU cell": kind(lambda: nn.GRUCell(6, 6)),
    "an embedding": kind(lambda: nn.Embedding(4, 6), words),
    "an embedding with padding": kind(lambda: nn.Embedding(4, 6, padding_idx=0), words),
    "an embedding scaled by frequency": kind(lambda: nn.Embedding(4, 6, scale_grad_by_freq=True), words),
    "a bag of embeddings": kind(lambda: nn.EmbeddingBag(4, 6, padding_idx=1), words),
    "weight norm": kind(lambda: parametrizations.weight_norm(linear())),
    "a replaced buffer": kind(middle=use_then_replace),
    "a buffer changed in place": kind(middle=doing(lambda self, x: self.average.lerp_(x.detach().mean(0), 0.3))),
    "a queue": kind(
        middle=enqueue,
        prepare=lambda self: [
            self.register_buffer("queue", torch.zeros(3, 6)),
            self.register_buffer("pointer", torch.zeros(1, dtype=torch.long)),
        ],
    ),
    "a frozen teacher that follows": kind(
        linear, teach, prepare=setting(teacher=lambda self: copy.deepcopy(self.layer).requires_grad_(False))
    ),
    "a penalty on trainable weights": kind(
        criterion=lambda self, *batch: (
            F.cross_entropy(*batch)
            + sum(p.square().sum() for p in self.parameters() if p.requires_grad and isinstance(p, nn.Parameter))
        )
    ),
    "class weights and ignored labels": kind(
        criterion=lambda _, x, y: F.cross_entropy(x, y, torch.tensor([1.0, 2, 3]), ignore_index=1, label_smoothing=0.1)
    ),
    "a margin loss": kind(criterion=lambda _, x, y: F.multi_margin_loss(x, y)),
    "distances, a median and a transform": kind(
        middle=lambda _, x: x + torch.cdist(x, x + 1).mean() + x.median(0).values + torch.fft.fft(x).abs()
    ),
    "an autograd.Function with a rule": kind(middle=lambda _, x: NewReversal.apply(x)),
    "masks in place": kind(middle=mask_in_place),
    "a stop of the gradient": kind(middle=lambda _, x: x + (x.round() - x).detach()),
    "the step's number": kind(middle=lambda self, x: x / (1 + self.global_step + self.current_epoch)),
    "no batch_idx": kind(training_step=lambda self, batch: Base.training_step(self, batch, 0)),
    "a dict from the step": kind(training_step=lambda self, *batch: {"loss": Base.training_step(self, *batch)}),
    "AdamW": optimiser(lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, amsgrad=True)),
    "RMSprop": optimiser(lambda parameters: torch.optim.RMSprop(parameters, lr=0.01, eps=1e-2)),
    "an optimiser for one layer": kind(configure_optimizers=lambda self: SGD(self.head.parameters(), lr=0.1)),
    "a scheduler by step": kind(configure_optimizers=scheduled("step")),
    "a scheduler by epoch": kind(configure_optimizers=scheduled("epoch")),
    "first weights from on_fit_start": kind(on_fit_start=lambda self: nn.init.eye_(self.head.weight)),
    "layers from setup": kind(setup=lambda self, stage: setattr(self, "layer", copy.deepcopy(self.first))),
    "dropout": kind(lambda: nn.Sequential(nn.Dropout(0.3), nn.AlphaDropout(0.1)), random=True),
    "Gumbel noise": kind(middle=lambda _, x: F.gumbel_softmax(x) + x.clone().normal_().detach(), random=True),
    "a distribution": kind(middle=lambda _, x: torch.distributions.Normal(x, x.exp()).log_prob(x * x)),
}

ALONE = {
    "a gradient hook": kind(prepare=lambda self: self.head.weight.register_hook(torch.zeros_like)),
    "a hook on an activation": kind(middle=doing(lambda _, x: x.register_hook(torch.neg))),
    "a backward hook": kind(prepare=lambda s: s.head.register_full_backward_hook(lambda _, g, __: (2 * g[0],))),
    "a hook after accumulation": kind(
        prepare=lambda self: self.head.bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    ),
    "assigning to .data": kind(middle=doing(lambda self, x: setattr(self.average, "data", x.detach().mean(0)))),
    "clamping .data": kind(middle=doing(lambda self, x: self.head.weight.data.clamp_(-0.1, 0.1))),
    "an autograd.Function": kind(middle=lambda _, x: Reversal.apply(x)),
    "a gradient penalty": kind(middle=penalise_gradient),
    "checkpointing": kind(linear, lambda self, x: checkpoint(self.layer, x, use_reentrant=False)),
    "reentrant checkpointing": kind(linear, lambda self, x: checkpoint(self.layer, x, use_reentrant=True)),
    "torch.vmap": kind(linear, lambda self, x: torch.vmap(self.layer)(x)),
    "writing through a view": kind(middle=through_a_view),
    "a branch on the data": kind(middle=lambda _, x: x if x[0, 0] > 0 else -x),
    "NumPy": kind(middle=lambda _, x: x + torch.from_numpy(x.detach().numpy().mean(0))),
    "an LSTM": kind(lambda: nn.LSTM(2, 2, batch_first=True), sequence),
    "an embedding with max_norm": kind(lambda: nn.Embedding(4, 6, max_norm=1.0), words),
    "a sparse embedding": kind(
        lambda: nn.Embedding(4, 6, sparse=True), words, configure_optimizers=lambda s: SGD(s.parameters(), lr=0.1)
    ),
    "SparseAdam": kind(lambda: nn.EmbeddingBag(4, 6, sparse=True), words, configure_optimizers=sparse_adam),
    "a sparse buffer": kind(
        middle=lambda self, x: (self.graph @ x.T).T,
        prepare=lambda self: self.register_buffer("graph", torch.eye(6).flip(0).to_sparse()),
    ),
    "a complex parameter": kind(
        middle=lambda self, x: (x * self.phase).real,
        prepare=setting(phase=lambda _: nn.Parameter(torch.randn(6, dtype=torch.cfloat))),
    ),
    "InstanceNorm with statistics": kind(lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True), image),
    "the older weight norm": kind(lambda: nn.utils.weight_norm(linear())),
    "the older spectral norm": kind(lambda: nn.utils.spectral_norm(linear())),
    "spectral norm": kind(lambda: parametrizations.spectral_norm(linear())),
    "pruning": kind(lambda: prune.l1_unstructured(linear(), "weight", 0.5)),
    "TorchScript": kind(lambda: torch.jit.script(linear())),
    "a compiled layer": kind(lambda: torch.compile(linear(), backend="eager")),
    "a weight held in a list": kind(
        middle=lambda self, x: x + self.held[0].detach(), prepare=setting(held=lambda self: [self.first.bias])
    ),
    "a view of a weight": kind(
        middle=lambda self, x: x + self.row, prepare=setting(row=lambda self: self.first.weight.detach()[0])
    ),
    "a counter in an object": kind(middle=count_inside, prepare=setting(counter=lambda _: Counter())),
    "a buffer filled on first use": kind(
        middle=cached, prepare=lambda self: self.register_buffer("table", None, persistent=False)
    ),
    "a metric": kind(middle=doing(lambda self, x: self.mean(x.detach())), prepare=setting(mean=lambda _: MeanMetric())),
    "a seed in the step": kind(middle=lambda _, x: (torch.manual_seed(1), F.dropout(x))[1]),
    "a generator of its own": kind(middle=lambda _, x: x + torch.rand(6, generator=torch.Generator().manual_seed(1))),
    "Python's generator": kind(middle=lambda _, x: x * random.random(), random=True),
    "a skipped batch": kind(training_step=lambda self, b, i: None if i == 1 else Base.training_step(self, b, i)),
    "a skipped batch under a scheduler": kind(
        training_step=lambda self, b, i: None if i == 1 else Base.training_step(self, b, i) / (1 + self.global_step),
        configure_optimizers=scheduled("step"),
    ),
    "the last step's gradient": kind(
        middle=lambda self, x: x if self.first.bias.grad is None else x + self.first.bias.grad.clone()
    ),
    "clamping before zero_grad": kind(on_before_zero_grad=lambda self, _: self.head.weight.data.clamp_(-0.1, 0.1)),
    "editing gradients": kind(on_after_backward=lambda self: self.first.weight.grad.mul_(3)),
    "the rate in on_train_batch_end": kind(
        configure_optimizers=scheduled("epoch"),
        on_train_batch_end=lambda self, *_: self.average.add_(self.lr_schedulers().get_last_lr()[0]),
    ),
    "a rate set by hand": kind(on_train_epoch_end=halve_rate),
    "unfreezing": kind(
        prepare=freeze, on_train_epoch_start=lambda self: self.first.requires_grad_(self.current_epoch > 0)
    ),
    "a transfer hook": kind(on_after_batch_transfer=lambda self, batch, _: (batch[0] * 2, batch[1])),
    "Adagrad": optimiser(lambda parameters: torch.optim.Adagrad(parameters, lr=0.05, eps=1e-2)),
    "an optimiser that needs a closure": optimiser(NeedsClosure),
    "an optimiser's hook": kind(configure_optimizers=hooked_optimiser),
    "an optimiser made once": kind(
        prepare=setting(made=lambda self: SGD(self.parameters(), lr=0.1, momentum=0.9)),
        configure_optimizers=lambda self: self.made,
    ),
    "a rate from the weights": kind(
        configure_optimizers=lambda self: SGD(self.parameters(), lr=self.head.weight.abs().mean().item())
    ),
}
