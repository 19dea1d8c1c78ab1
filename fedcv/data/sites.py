"""Where a federation's data lives."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor

from fedcv.data.policy import SitePolicy
from fedcv.data.tables import natural_key, spelling_key, warn_of_twins
from fedcv.errors import require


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
        secret: At a real site, a lasting secret, from which it draws the weights of a minimum count.
        records: At a real site, the id of each training sample, in the data set's order. See the module's ``records``.
    """

    name: str
    train: Iterable[Any] | None = field(default=None, repr=False)
    samples: int = 0
    validate: Iterable[Any] | None = field(default=None, repr=False)
    test: Iterable[Any] | None = field(default=None, repr=False)
    groups: tuple[str, ...] = ("",)
    fingerprint: str = ""
    unlabelled: Iterable[Any] | None = field(default=None, repr=False)
    secret: str = field(default="", repr=False)
    records: tuple[str, ...] = field(default=(), repr=False)


class FederatedDataModule(LightningDataModule):
    """A data module that knows which site holds what. Its ``train_dataloader`` is the pooled data."""

    local_options: ClassVar[tuple[str, ...]] = ()
    """Options that may differ between real sites, besides those named like a path, folder or number of workers."""

    exports: ClassVar[dict[str, str]] = {}
    """The files that ``export`` writes, each with how it starts. Another file with such a name stops the run."""

    policy = SitePolicy()
    """The site's own. What it offers the server must keep to it, and so must what a simulation puts in its model."""

    private = False
    """Whether the run is differentially private. The run sets this and ``policy`` before it reads any data."""

    shared_secret: str | None = None
    """At a real site whose keys hold one: a secret that all sites have and the server lacks, for pseudonyms."""

    spent: Container[str] = frozenset()
    """The ``records`` that have no privacy budget left. ``sites`` must not train on them."""

    def sites(self) -> list[Site]:
        """The sites, in a fixed order. Called after ``setup``."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What a model must know of the data, such as class names, as JSON values. It is stored with the model."""
        return {}

    def inherit(self, description: dict[str, Any]) -> None:
        """Before ``setup`` or ``agree``, if the run starts from a stored model: the description of that one's data."""

    def resume(self, description: dict[str, Any]) -> None:
        """Before ``setup``, if a simulation resumes from a checkpoint: the description that it must have again."""

    def run_notes(self, model: LightningModule) -> dict[str, Any]:
        """JSON values to store with the final model, from the data at hand. A private run does not ask for them."""
        return {}

    def remarks(self) -> dict[str, str]:
        """What a reader of the scores must know, such as the protocol, by topic. The summary holds it."""
        return {}

    def take_results(self, results: dict[str, dict[str, Tensor]]) -> None:
        """Before ``export``: by name, what the callbacks have left in the ``results`` of the clients that are here."""

    def export(self, model: LightningModule, folder: Path) -> None:
        """Write the sites' own results, such as predictions, into the run folder. ``model`` is the final global one."""

    def details(self, model: LightningModule, observed: dict[str, dict[str, Tensor]]) -> dict[str, Any]:
        """What the report shows besides scores. ``observed`` is, by site, the module's ``observe`` of its tests."""
        return {}

    # With real sites, each has its own data module, and the server has one that reads nothing.

    def offer(self, site: str) -> dict[str, Any]:
        """At a real site, in place of ``setup``: read its data, and return what must be agreed, as JSON values."""
        for stage in ("fit", "test"):
            self.setup(stage)
        return {"description": self.describe()}

    def records(self) -> list[str]:
        """At a real site, after ``offer``: an id for each of its samples, which no option and no new sample changes.

        Each then has its own privacy budget, if ``sites`` lists them in ``Site.records``. Otherwise all share one.
        """
        return []

    def agree(self, offers: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """At the server: the agreement that follows from the sites' offers. Its ``description`` builds the model."""
        return {"description": common_description(offers)}

    def adopt(self, terms: dict[str, Any]) -> None:
        """At a real site: take the agreement. ``describe`` then gives its description, and ``sites`` this site's."""


def common_description(offers: dict[str, dict[str, Any]], apart_from: Container[str] = ()) -> dict[str, Any]:
    """The first site's description. The others' must equal it, apart from some keys."""
    (first, ours), *others = ((site, offer["description"]) for site, offer in offers.items())
    for site, theirs in others:
        for key in (*ours, *theirs):
            require(
                key in apart_from or ours.get(key) == theirs.get(key),
                f"The sites' data differ in {key}: {ours.get(key)} at {first}, and {theirs.get(key)} at {site}.",
            )
    return dict(ours)


def agreed_names(names: dict[str, list[str]], what: str) -> list[str]:
    """All the sites' names of something, in natural order. Walk beside walk would make two classes out of one."""
    seen: dict[str, tuple[str, str]] = {}
    for site, held in names.items():
        for name in held:
            other, where = seen.setdefault(spelling_key(name), (name, site))
            require(
                other == name or where == site,
                f"The {what} is {other!r} at {where} and {name!r} at {site}. Spell them alike if they are the same, "
                "or make them differ more.",
            )
    warn_of_twins((name for held in names.values() for name in held), what)
    return sorted({name for held in names.values() for name in held}, key=natural_key)
