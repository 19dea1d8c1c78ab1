"""Dealing an ordinary data module's training set out to simulated clients."""

import hashlib
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from fedcv.data.sites import Site
from fedcv.errors import FedCVError, refuse, require, require_positive, require_rate


class Partitioner:
    """Splits a training set among clients. Subclasses implement ``split``.

    The loader must have a map-style data set, and no sampler of its own. If the module has BatchNorm, a last batch of
    one sample joins the batch before it. A client that ``drop_last`` would leave no batch gets one short batch.

    Args:
        test_fraction: The share of each client's samples on which it scores its own model, as ``seen/``.
            Personalised methods need it. These samples come from the training set, and so have its augmentation.
        val_fraction: The same for validation.
    """

    test_fraction = val_fraction = 0.0

    def __init__(self, test_fraction: float = 0.0, val_fraction: float = 0.0) -> None:
        require_rate("trainer.partitioner", test_fraction=test_fraction, val_fraction=val_fraction)
        require(test_fraction + val_fraction < 1, "trainer.partitioner would hold out all of a client's samples.")
        self.test_fraction, self.val_fraction = test_fraction, val_fraction

    def split(self, dataset: Any, rng: np.random.Generator) -> list[np.ndarray]:
        """Each client's indices into the data set."""
        raise NotImplementedError

    def clients(self, source: LightningDataModule | LightningModule, seed: int, batch_norm: bool) -> list[Site]:
        """With ``batch_norm``, a last batch of one sample, which BatchNorm refuses, joins the batch before it."""
        loader = loader_of(source, "train_dataloader")
        _check_divisible(loader)
        rng, sites = np.random.default_rng(seed), []
        for number, share in enumerate(self.split(loader.dataset, rng)):
            counts = [int(fraction * len(share)) for fraction in (self.test_fraction, self.val_fraction)]
            parts = np.split(rng.permutation(share) if any(counts) else share, np.cumsum(counts))
            *held, train = (Subset(loader.dataset, part.tolist()) for part in parts)
            test, val = (DataLoader(part, loader.batch_size, collate_fn=loader.collate_fn) or None for part in held)
            mark = hashlib.blake2b(str(train.indices).encode(), digest_size=8).hexdigest()
            batches = _loader_like(loader, train, batch_norm)
            sites.append(Site(f"client {number}", batches, len(train), val, test, ("seen",), mark))
        return sites


class IID(Partitioner):
    """Equal random shares.

    Args:
        num_clients: How many clients.
        **held_out: ``test_fraction`` and ``val_fraction``, the shares on which a client scores its own model.
    """

    def __init__(self, num_clients: int = 10, **held_out: float) -> None:
        super().__init__(**held_out)
        require_positive("IID", num_clients=num_clients)
        self.num_clients = num_clients

    def split(self, dataset: Any, rng: np.random.Generator) -> list[np.ndarray]:
        _require_enough(dataset, self.num_clients, 1)
        return [np.sort(share) for share in np.array_split(rng.permutation(len(dataset)), self.num_clients)]


class Dirichlet(Partitioner):
    """Label skew: each class is divided among the clients in proportions drawn from Dirichlet(alpha).

    Args:
        num_clients: How many clients.
        alpha: Small values give each client few classes; large ones approach IID.
        key: Where a sample has its label: a position, or a key if samples are dicts.
        min_samples: A client with fewer takes the rest from the largest client.
        **held_out: ``test_fraction`` and ``val_fraction``, the shares on which a client scores its own model.
    """

    def __init__(
        self, num_clients: int = 10, alpha: float = 0.5, key: int | str = 1, min_samples: int = 2, **held_out: float
    ) -> None:
        super().__init__(**held_out)
        require_positive("Dirichlet", num_clients=num_clients, alpha=alpha, min_samples=min_samples)
        self.num_clients, self.alpha, self.key, self.min_samples = num_clients, alpha, key, min_samples

    def split(self, dataset: Any, rng: np.random.Generator) -> list[np.ndarray]:
        _require_enough(dataset, self.num_clients, self.min_samples)
        shares: list[list[int]] = [[] for _ in range(self.num_clients)]
        for members in _indices_by_value(dataset, self.key):
            cuts = np.cumsum(rng.dirichlet([self.alpha] * self.num_clients))[:-1] * len(members)
            for share, part in zip(shares, np.split(rng.permutation(members), cuts.round().astype(int)), strict=True):
                share.extend(part)
        for share in shares:
            while len(share) < self.min_samples:
                share.append(max(shares, key=len).pop())
        return [np.sort(share) for share in shares]


class ByGroup(Partitioner):
    """One client for each value of a field, such as a hospital, a writer or a camera.

    Args:
        key: Where a sample has its group: a position, or a key if samples are dicts.
        groups: In place of ``key``, the group of every training sample.
        **held_out: ``test_fraction`` and ``val_fraction``, the shares on which a client scores its own model.
    """

    def __init__(self, key: int | str | None = None, groups: list[int | str] | None = None, **held_out: float) -> None:
        super().__init__(**held_out)
        require((key is None) != (groups is None), "ByGroup needs either key or groups.")
        self.key, self.groups = key, groups

    def split(self, dataset: Any, rng: np.random.Generator) -> list[np.ndarray]:
        if self.groups is None:
            return _indices_by_value(dataset, self.key)
        require(len(self.groups) == len(dataset), f"ByGroup has {len(self.groups)} groups for {len(dataset)} samples.")
        return _indices_by_value([(group,) for group in self.groups], 0)


def loader_of(source: LightningDataModule | LightningModule, hook: str) -> Any:
    """The one loader that a hook returns. Only the training loader must exist."""
    loader = getattr(source, hook)() if is_overridden(hook, source) else None
    require(loader is not None or hook != "train_dataloader", f"{type(source).__name__} has no train_dataloader.")
    if isinstance(loader, list | tuple) and len(loader) == 1 and isinstance(loader[0], DataLoader):
        return loader[0]
    if isinstance(loader, list | tuple | dict):
        refuse(f"More than one loader from {hook}", "return one DataLoader")
    return loader


def central_site(source: LightningDataModule | LightningModule) -> Site:
    """The site that scores the global model on an ordinary data module's validation and test data."""
    return Site("evaluation", validate=loader_of(source, "val_dataloader"), test=loader_of(source, "test_dataloader"))


def _require_enough(dataset: Sized, clients: int, each: int) -> None:
    require(
        len(dataset) >= clients * each,
        f"num_clients: {clients} clients need at least {clients * each} samples, and there are {len(dataset)}.",
    )


def _indices_by_value(dataset: Any, key: int | str | None) -> list[np.ndarray]:
    members: dict[Any, list[int]] = {}
    for index in range(len(dataset)):
        sample = dataset[index]
        try:
            value = sample[key]
            value = value.item() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
            members.setdefault(value, []).append(index)
        except (IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise FedCVError(f"trainer.partitioner: sample {index} has no single value at key {key!r}.") from error
    return [np.array(members[value]) for value in sorted(members, key=lambda value: (isinstance(value, str), value))]


def _check_divisible(loader: Any) -> None:
    advice = "subclass fedcv.FederatedDataModule, and give each site its own loader"
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        refuse("Partitioning anything but a plain DataLoader over an indexed data set", advice)
    sampler = loader.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    plain = type(loader.batch_sampler) is BatchSampler and loader.batch_size is not None
    if not plain or not (shuffles or type(sampler) is SequentialSampler):
        refuse("Partitioning a DataLoader with its own sampler", advice)


def _loader_like(loader: DataLoader, dataset: Subset, batch_norm: bool) -> DataLoader:
    """A client's loader. It draws from the round's seed, and keeps no workers alive between rounds."""
    assert loader.batch_size is not None
    order = RandomSampler(dataset) if type(loader.sampler) is RandomSampler and len(dataset) else range(len(dataset))
    lone = batch_norm and not loader.drop_last and len(dataset) > 1 and len(dataset) % loader.batch_size == 1
    batches = (
        _LongLastBatch(order, loader.batch_size, True)
        if lone
        else BatchSampler(order, loader.batch_size, loader.drop_last)
    )
    kept = (
        "collate_fn",
        "num_workers",
        "pin_memory",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "prefetch_factor",
    )
    return DataLoader(dataset, batch_sampler=batches, **{name: getattr(loader, name) for name in kept})


class _LongLastBatch(BatchSampler):
    """Full batches, the last of which also takes the samples left over."""

    def __iter__(self) -> Iterator[list[int]]:
        order = list(self.sampler)
        for number in range(1, len(self) + 1):
            yield order[(number - 1) * self.batch_size : number * self.batch_size if number < len(self) else None]
