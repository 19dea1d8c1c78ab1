"""Who holds which samples, and which views of them."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components

from fedclust.data.readers.dataset import MultiView
from fedclust.data.readers.folder import respelled
from fedclust.data.readers.sources import Source
from fedcv.data.tables import natural_key, read_table, warn_of_twins
from fedcv.errors import FedCVError, listing, require, require_positive, suggestion

MIN_GROUP = 3
"""No sum leaves a client unless it is over at least this many samples."""

_SAMPLES_A_CLIENT = 200
_SAMPLES_OF_EACH_CLASS = 10


@dataclass(frozen=True)
class Share:
    """A client's samples, as rows of the data set, and ``present`` [samples, views] for their views there."""

    name: str
    rows: np.ndarray
    present: np.ndarray


@dataclass(frozen=True)
class Scenario:
    """A simulated federation. ``MultiViewDataModule`` describes the options."""

    num_clients: int | None = None
    multi_view_fraction: float | None = None
    client_views: list[list[int | str]] | None = None
    dirichlet_alpha: float | None = None
    classes_per_client: int | None = None
    size_ratio: float = 1.0

    def __post_init__(self) -> None:
        counts = {"num_clients": self.num_clients, "classes_per_client": self.classes_per_client}
        require_positive("data", dirichlet_alpha=self.dirichlet_alpha, **counts)
        fraction = self.multi_view_fraction
        require(0 <= (fraction or 0) <= 1, f"data: multi_view_fraction must be from 0 to 1, not {fraction}.")
        require(fraction is None or not self.client_views, "data: set multi_view_fraction or client_views, not both.")
        require(1 <= self.size_ratio < np.inf, f"data: size_ratio must be 1 or more, not {self.size_ratio}.")

    def deal(self, data: MultiView, rng: np.random.Generator) -> list[Share]:
        clients = self.num_clients or int(np.clip(len(data) // _SAMPLES_A_CLIENT, 4, 48))
        require(
            clients * MIN_GROUP <= len(data),
            f"data.num_clients: {clients} clients need {clients * MIN_GROUP} samples, and there are {len(data)}.",
        )
        sizes = rng.permutation(np.geomspace(1, self.size_ratio, clients))
        if self.dirichlet_alpha or self.classes_per_client:
            shares = self._by_class(data, sizes, rng)
        else:
            shares = _cut(rng.permutation(len(data)), sizes)
        for share in shares:
            while len(share) < MIN_GROUP:
                share.append(max(shares, key=len).pop())

        holds, present = self._views(data, clients), data.present
        usable = present.astype(int) @ holds.T.astype(int) > 0  # [samples, clients]
        owner = np.empty(len(data), dtype=int)
        for client, share in enumerate(shares):
            owner[share] = client
        for row in np.flatnonzero(~usable[np.arange(len(data)), owner]):  # it lacks its client's views
            require(usable[row].any(), f"No client holds a view that sample {data.ids[row]} has.")
            owner[row] = rng.choice(np.flatnonzero(usable[row]))
        rows = [np.flatnonzero(owner == client) for client in range(clients)]
        return [Share(f"client {i}", rows[i], present[rows[i]] & holds[i]) for i in range(clients)]

    def _views(self, data: MultiView, clients: int) -> np.ndarray:
        """[clients, views]. Multi-view clients come first, and single views are dealt out in turn."""
        count = len(data.views)
        if self.client_views:
            require(len(self.client_views) <= clients, f"data.client_views has more entries than {clients} clients.")
            sets = [_view_mask(data, names, "data.client_views") for names in self.client_views]
            return np.stack([sets[client % len(sets)] for client in range(clients)])
        fraction = 0.5 if self.multi_view_fraction is None else self.multi_view_fraction
        whole = max(round(fraction * clients), int(fraction > 0))
        return np.vstack([np.ones((whole, count), bool), np.eye(count, dtype=bool)[np.arange(clients - whole) % count]])

    def _by_class(self, data: MultiView, sizes: np.ndarray, rng: np.random.Generator) -> list[list[int]]:
        """Each class is divided among the clients that hold it: equally, or by a draw from the Dirichlet."""
        labels, classes, clients = data.label_numbers(), len(data.classes), len(sizes)
        require(
            labels.min() >= 0, "data.dirichlet_alpha and classes_per_client simulate skew from every sample's label."
        )
        each = self.classes_per_client or classes
        require(
            each <= classes <= each * clients,
            f"data.classes_per_client: {clients} clients with {each} classes each cannot hold {classes} in all.",
        )
        preference = rng.random((clients, classes))
        preference[np.resize(rng.permutation(clients), classes), rng.permutation(classes)] += 1  # all have a holder
        holds = preference.argsort(1).argsort(1) >= classes - each
        shares: list[list[int]] = [[] for _ in range(clients)]
        for label in range(classes):
            members, holders = rng.permutation(np.flatnonzero(labels == label)), np.flatnonzero(holds[:, label])
            floor = min(_SAMPLES_OF_EACH_CLASS, len(members) // len(holders)) if self.classes_per_client else 0
            draw = rng.dirichlet([self.dirichlet_alpha] * len(holders)) if self.dirichlet_alpha else 1
            first, rest = np.split(members, [floor * len(holders)])
            parts = zip(holders, _cut(first, np.ones(len(holders))), _cut(rest, draw * sizes[holders]), strict=True)
            for client, guaranteed, drawn in parts:
                shares[client] += guaranteed + drawn
        return shares


def own_sites(data: MultiView, table: Source | Path | None) -> list[Share]:
    """The user's sites: from a CSV with id, site and perhaps views, or else from the data's own site column."""
    sites, present = list(data.sites or [""] * len(data)), data.present
    if table is not None:
        table = table if isinstance(table, Source) else Source(table)
        rows, seen = {name: row for row, name in enumerate(data.ids)}, set()
        listed = read_table(table.path, ("id", "site"), ("views",), table.as_csv())
        for (line, cells), name in zip(listed, respelled([cells["id"] for _, cells in listed], rows), strict=True):
            where = f"{table}, line {line}"
            require(name in rows, f"{where}: the data has no sample {name}. Its ids start {listing(data.ids[:3])}.")
            require(name not in seen, f"{where}: sample {name} is listed twice.")
            seen.add(name)
            sites[rows[name]] = cells["site"]
            if views := cells.get("views"):
                names = [views] if views in (view.name for view in data.views) else re.split(r"\s*[+;,|]\s*", views)
                present[rows[name]] &= _view_mask(data, names, where)
                require(present[rows[name]].any(), f"{where}: sample {name} has none of the views {views}.")
    homeless = [name for name, site in zip(data.ids, sites, strict=True) if not site]
    require(not homeless, f"{table or 'The data'} gives no site for sample {listing(homeless, 5)}.")
    spellings = {site.casefold(): site for site in sites}
    for site in set(sites) - set(spellings.values()):
        raise FedCVError(f"The sites {site} and {spellings[site.casefold()]} differ only in case. Spell them alike.")
    if table is not None:
        warn_of_twins(sites, "site")
    where_held = np.array(sites)
    members = {site: np.flatnonzero(where_held == site) for site in sorted(set(sites), key=natural_key)}
    return [Share(site, rows, present[rows]) for site, rows in members.items()]


def check_shares(data: MultiView, shares: list[Share], whole: bool = True) -> None:
    """Unless ``whole``, they are one real site's, and other sites may link its views."""
    for share in shares:
        require(
            len(share.rows) >= MIN_GROUP,
            f"{share.name} has {len(share.rows)} samples. A site needs {MIN_GROUP}, or its sums would give them away.",
        )
    if whole:
        require_linked([view.name for view in data.views], view_links(shares))


def view_links(shares: list[Share]) -> np.ndarray:
    """[views, views]: whether some sample has both."""
    present = np.vstack([share.present for share in shares]).astype(int)
    return present.T @ present > 0


def require_linked(views: list[str], links: np.ndarray, advice: str = "") -> None:
    count, component = connected_components(links, directed=False)
    if count > 1:
        one, other = (views[int(np.argmax(component == number))] for number in (0, 1))
        raise FedCVError(
            f"No sample at any site links the views {one} and {other}, so their clusters cannot be matched. Give a "
            "client both (data.multi_view_fraction, or equal ids in the CSV files), or leave one out with data.views."
            + advice
        )


def _view_mask(data: MultiView, chosen: list[int | str] | list[str], where: str) -> np.ndarray:
    """Views by name, or by number from 0."""
    names, mask = [view.name for view in data.views], np.zeros(len(data.views), bool)
    for name in map(str, chosen):
        known = name in names or (name.isdecimal() and int(name) < len(names))
        require(known, f"{where}: there is no view {name}.{suggestion(name, names)} The views are {listing(names)}.")
        mask[names.index(name) if name in names else int(name)] = True
    require(mask.any(), f"{where}: a client needs at least one view.")
    return mask


def _cut(members: np.ndarray, weights: np.ndarray) -> list[list[int]]:
    cuts = (np.cumsum(weights)[:-1] / weights.sum() * len(members)).round().astype(int)
    return [part.tolist() for part in np.split(members, cuts)]
