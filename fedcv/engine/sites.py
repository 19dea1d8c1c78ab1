"""Where a federation's data lives."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from fedcv.engine.message import Tensors


@dataclass(frozen=True)
class Site:
    """One holder of data. A site with training data is a client; any other only scores the global model.

    Attributes:
        name: How messages to the user name it.
        train: Its training batches: a ``DataLoader``, or any iterable with a length that can be read many times.
        samples: The number of training samples, which is its weight in averages.
        validate: Its validation batches.
        test: Its test batches.
        unlabelled: Batches that a callback may adapt the model to before the site scores it.
        groups: Its scores count towards each of these: in group ``seen``, ``top1`` is reported as ``seen/top1``.
            The empty name adds no prefix.
        fingerprint: Identifies its training data, so that a resume with other data is refused.
    """

    name: str
    train: Iterable[Any] | None = field(default=None, repr=False)
    samples: int = 0
    validate: Iterable[Any] | None = field(default=None, repr=False)
    test: Iterable[Any] | None = field(default=None, repr=False)
    groups: tuple[str, ...] = ("",)
    fingerprint: str = ""
    unlabelled: Iterable[Any] | None = field(default=None, repr=False)


class FederatedDataModule(LightningDataModule):
    """A data module that knows which site holds what. Its ``train_dataloader`` is the pooled data."""

    def sites(self) -> list[Site]:
        """The sites, in a fixed order. Called after ``setup``."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What a model must know of the data, such as class names, as JSON values. It is stored with the model."""
        return {}

    def remarks(self) -> dict[str, str]:
        """What a reader of the scores must know, such as the protocol, by topic. The summary holds it."""
        return {}

    def export(self, model: LightningModule, folder: Path) -> None:
        """Write the sites' own results, such as predictions, into the run folder. ``model`` is the final global one."""

    def details(self, model: LightningModule, observed: dict[str, Tensors]) -> dict[str, Any]:
        """What the report shows besides scores. ``observed`` is, by site, the module's ``observe`` of its tests."""
        return {}
