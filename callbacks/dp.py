"""Differential privacy for one sample (Abadi et al., CCS 2016), and for one client (McMahan et al., ICLR 2018)."""

import math
import random

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from fedcv import Aggregator, Callback, Client, Message, Phase, Server, Stage, Tensors
from fedcv.engine.callback import having
from fedcv.engine.client.batchless import has_hook
from fedcv.engine.message import to_wire
from fedcv.errors import listing, require, require_positive
from fedcv.privacy import DifferentialPrivacy, noise_for
from fedcv.privacy.mechanism import shares_noise

_TRAINING_HOOKS = ("on_train_start", "on_gradients", "on_train_end", "on_update_sent")


class SampleDP(DifferentialPrivacy):
    """(ε, δ)-differential privacy for one sample, such as a clip. Ridge and CCAClustering switch to private solvers.

    A network trains by DP-SGD at each client. A step takes each sample with chance q, clips each one's gradient to C,
    and uses (Σ gradients + N(0, z²C²)) / (q n). z follows from the budget and the client's steps in the whole run.

    Under a secure sum, each of n sites adds 1 / (n − 1) of a query's variance, which it divides among its clients. In
    training it adds 1 / (t − 1), where t sites are the sum's threshold, but only with one local step of plain SGD a
    round, and no callback or hook that acts on the gradient. Otherwise, and with two sites, each adds all of it.

    No batch is ever loaded. Each sample has a pass of its own, or a row of a stacked pass that cannot read the others.
    After it, all that the code can reach is put back: weights, buffers, attributes, containers, hooks, closures,
    classes, globals, the optimiser, and the attributes of the data set and the data module. So for your own module:

    - A running mean or a memory bank changes for that sample's pass only.
    - A sample whose pass fails, is skipped or is not finite counts as zero. A site stops only if all of its fail.
    - BatchNorm, lazy layers, ``on_train_batch_start`` and ``on_train_batch_end`` need a batch, and are refused.
    - Hooks between passes, such as ``on_train_start``, may log, and edit the noisy gradient or the learning rate. One
      that changes the module is refused, since it could read the data.
    - An iterator, or a write to an array or plain tensor of over 2²² values, cannot be put back, and is refused.
    - Files, ``functools.cache``, state inside an installed library, the items of a container with more than 10,000,
      and a data set's own arrays are not seen. Keep nothing of a sample there.

    A run that continues from a private model must have the same unit, and its clients do not take over their own
    layers. The budgets of solvers and of ``ClientDP`` compose exactly. With DP-SGD, the runs' ε and δ are added.

    Args:
        epsilon: The budget ε for the whole run.
        delta: δ. Keep it well below one over the number of samples.
        clip: C, for a network.
        sample_rate: q. By default a batch's share of the client's samples; or 1 where the noise can be shared.
        public_scores: Treat results that have no noise as public. Real sites then send their scores, trainer.monitor
            may use them, and a simulation writes details.json and assignments.csv. It always shows its scores.
    """

    unit = "sample"
    single_replies = ("budget",)
    means = ()
    any_device = True
    order = Stage.SITES - 10

    def __init__(
        self,
        epsilon: float = 8.0,
        delta: float = 1e-5,
        clip: float = 1.0,
        sample_rate: float | None = None,
        public_scores: bool = False,
    ) -> None:
        super().__init__(epsilon, delta, public_scores)
        require_positive("SampleDP", clip=clip, sample_rate=sample_rate)
        require((sample_rate or 1) <= 1, f"SampleDP: sample_rate must be at most 1, not {sample_rate}.")
        self.clip, self.sample_rate = clip, sample_rate

    def setup(self, model: LightningModule) -> None:
        super().setup(model)
        mixing = _batch_statistics(model)
        require(
            not mixing, f"SampleDP cannot cover {listing(mixing)}, which mixes samples. Use LayerNorm or GroupNorm."
        )
        for hook in ("on_train_batch_start", "on_train_batch_end"):
            require(
                not has_hook(model, hook),
                f"SampleDP cannot cover {type(model).__name__}.{hook}, which is given whole batches.",
            )

    def terms_of(self, client: Client) -> tuple[float, ...]:
        return (*super().terms_of(client), *(self._schedule(client) if client.plan.trains else ()))

    def on_train_start(self, client: Client) -> None:
        require(client.plan.trains, "The server has asked for training, and this run has none.")

    def step_gradients(self, client: Client) -> Tensors:
        (rate, steps), samples = self._schedule(client), client.site.samples
        paid = self.spend(client, 1 / steps)  # if not, it still adds its noise, which others may rely on
        rows = (self.uniform(client, samples) < rate).nonzero().flatten().tolist() if paid else []
        among = self.hidden_among(client, "update") if self._can_share(client) else 1
        deviation = self.clip * noise_for(self.epsilon, self.delta, rate, steps) / among**0.5
        sums = self.noised(client, client.clipped_gradients(rows, self.clip), deviation)
        return {name: total / (rate * samples) for name, total in sums.items()}

    def on_send(self, client: Client, reply: Message) -> None:
        if client.exchange == "train":
            # Shares of noise add up to a Gaussian only if they are not rounded first.
            self.cover(client, "update", dict(client.update) if client.plan.summed else reply["update"])
        super().on_send(client, reply)

    def _schedule(self, client: Client) -> tuple[float, int]:
        """q, and the number of steps that the budget lasts for."""
        loader, plan = client.site.train, client.plan
        plain = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        order = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        require(
            plain
            and isinstance(order, RandomSampler | SequentialSampler | range)
            and len(order) == client.site.samples,
            "SampleDP draws single samples, so a site needs a DataLoader over all of a map-style data set. "
            "Where the loss compares samples, as in re-identification, use method/dp_client.",
        )
        phases = [phase for phase in plan.phases if phase.train]
        steps = sum(phase.rounds * self._steps(client, phase) for phase in phases)
        steps = math.ceil(steps * self.turns(plan) / sum(phase.rounds for phase in phases))
        usual = 1 if _one_summed_step(client) else min(1, plan.accumulate_grad_batches / len(loader))  # type: ignore[arg-type]
        return self.sample_rate or usual, steps

    def _steps(self, client: Client, phase: Phase) -> int:
        batches = len(client.site.train)  # type: ignore[arg-type]
        return phase.local_steps or phase.local_epochs * math.ceil(batches / client.plan.accumulate_grad_batches)

    def _can_share(self, client: Client) -> bool:
        """Whether the update is a fixed multiple of the noisy sum, and the client keeps nothing of it."""
        plan, optimizer = client.plan, client.model.trainer.optimizers[0]
        others = [other for other in client.callbacks if other is not self]
        return (
            _one_summed_step(client)
            and type(optimizer) is torch.optim.SGD
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            and not has_hook(client.model, "on_before_optimizer_step")
            and not (
                plan.gradient_clip_val or plan.keep_optimizer_state or {"mask", "local_work"} & client.received.keys()
            )
            and not any(having(hook, others) for hook in _TRAINING_HOOKS)
            and not any(isinstance(other, Aggregator) for other in others)
        )


class ClientDP(DifferentialPrivacy):
    """(ε, δ)-differential privacy for all of one client's data. Ridge and CCAClustering switch to private solvers.

    A client clips its whole update to C, and adds N(0, z²C²), or under a secure sum its share of that variance. Clients
    count equally, and each trains in a round with chance trainer.participation. The server knows who trained, so that
    sampling does not lower z, which follows from the budget and the rounds that a client may train in.
    Beside FedDyn, whose state follows the noisy update, each client adds all of the noise.
    It takes hundreds of clients for the mean to rise above the noise.

    Args:
        epsilon: The budget ε for the whole run.
        delta: δ. Keep it well below one over the number of clients.
        clip: C, for a network.
        public_scores: Treat results that have no noise as public. Real sites then send their scores, trainer.monitor
            may use them, and a simulation writes details.json and assignments.csv. It always shows its scores.
    """

    unit = "client"
    single_replies = ("budget",)
    means = ()
    any_device = True
    order = 100  # it clips what the other callbacks have made of the update

    def __init__(
        self, epsilon: float = 8.0, delta: float = 1e-5, clip: float = 1.0, public_scores: bool = False
    ) -> None:
        super().__init__(epsilon, delta, public_scores)
        require_positive("ClientDP", clip=clip)
        self.clip = clip

    def on_sample(self, server: Server) -> None:
        drawn = [client_id for client_id in server.eligible if random.random() < server.plan.participation]
        server.sampled = drawn if len(drawn) > server.plan.summed else []

    def on_round_start(self, server: Server) -> None:
        moving = [
            n for n in _batch_statistics(server.model) if f"{n}.running_mean" in server.weights.keys() - server.local
        ]
        require(
            not moving,
            f"ClientDP keeps buffers at the sites, so the statistics of {listing(moving)} would never be learnt. "
            "Use LayerNorm or GroupNorm.",
        )
        for client_id in server.sampled:
            server.weigh(1 / server.samples[client_id], client_id)

    def on_train_end(self, client: Client) -> None:
        update, turns = {n: t for n, t in client.update.items() if n not in client.frozen}, self.turns(client.plan)
        norm = math.hypot(*(float(change.abs().double().norm()) for change in update.values()))
        paid = self.spend(client, 1 / turns)
        if paid and norm < math.inf:
            update = {name: change * (self.clip / max(norm, self.clip)) for name, change in update.items()}
        else:
            update = {name: torch.zeros_like(change) for name, change in update.items()}
        among = 1 if self._sees_noise(client.callbacks) else self.hidden_among(client, "update")
        noise = noise_for(self.epsilon, self.delta, 1.0, turns) / among**0.5
        update = self.noised(client, update, self.clip * noise)
        client.update.update({name: change.clone() for name, change in update.items()})
        wire = torch.float32 if client.plan.summed else client.plan.wire
        self.cover(client, "update", to_wire(update, wire))

    def _sees_noise(self, callbacks: list[Callback]) -> bool:
        """Whether a callback is shown the noisy update. If it kept a share of noise, a later update could reveal it."""
        later = callbacks[callbacks.index(self) + 1 :]
        return bool(having("on_update_sent", callbacks) or having("on_train_end", later))


def _one_summed_step(client: Client) -> bool:
    one_step = all(phase.local_steps == 1 for phase in client.plan.phases if phase.train)
    return one_step and shares_noise(client.callbacks)


def _batch_statistics(model: nn.Module) -> list[str]:
    """The layers that normalise over a batch, or keep statistics of batches."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False)
    ]
