"""A multi-view data set as a federation of multi-view and single-view clients."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule

from fedclust.data.agreement import agree_on_views, without_free_text
from fedclust.data.assignments import assignments
from fedclust.data.batches import Batches, fingerprint, select
from fedclust.data.details import cluster_details
from fedclust.data.disclosure import pool_categories, with_common_classes, without_rare_values
from fedclust.data.holdings import BY_VIEW, VERTICAL_ADVICE, Holding, keys_of, laid_out, present_in
from fedclust.data.profiles import describe_clusters
from fedclust.data.readers import read_multiview
from fedclust.data.readers.dataset import Layout, MultiView, Several
from fedclust.data.readers.folder import SITES_FILE
from fedclust.data.readers.sources import list_tables
from fedclust.data.scenarios import MIN_GROUP, Scenario, Share, check_shares, own_sites, view_links
from fedclust.models.client import ClusterClient
from fedclust.serving.prediction import arrange_views
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.data.tables import text_encoding, write_table
from fedcv.engine.message import Tensors
from fedcv.errors import NotApplicableError, listing, require, require_positive, require_rate, warn_unused
from fedcv.system.console import say

_SCORING_BATCH = 4096


class MultiViewDataModule(FederatedDataModule):
    """Samples seen through several views, dealt among clients. Labels, if there are any, reach only the scores.

    **Tables** are joined on their ids: a column named id, sample_id or the like, a first column of text, or a column
    that every table has and that names each row. Ids that differ only in case, punctuation or leading zeros are joined.
    Without ids, rows are matched by position. A header is optional, and titles, comments, rows of units and footnotes
    are passed over. Cells may be separated by commas, semicolons, tabs, bars or spaces.

    - A column named label, class or target has the labels, and one named site or client has the sites.
    - Further ids and labels are left out: a name such as visit_id or outcome, row numbers, serial numbers, or a column
      that repeats the labels. So is text with more than 50 common categories, or with mostly unique values.
    - Other text becomes a column of 0 and 1 for each common category, and a date becomes days since 1970.
    - Empty cells, NA, ``?``, unknown and the like take the column's mean over all clients. As a label they mean none.
    - It refuses a row of totals, numbers with units or among text, dates whose day and month could be swapped, and a
      number such as −999 that is unlike the rest of its column. The message names the option that settles it.

    A model remembers all these choices except ``skip_rows``, so that a table of one new sample is read as the training
    tables were. After a run of real sites, it remembers whatever no two sites read differently.

    **In .mat and .npz files** the views are the matrices in a cell, or else the loose ones, dense or sparse. Images are
    flattened. Labels have a usual name such as Y or gt, or are the only vector with a few distinct values. A matrix
    named ind or mask marks the views that each sample has. A row of NaN is an absent view, and a single NaN is refused.
    If nothing else tells, a matrix with more rows than columns is read by rows, as any .npz is. MATLAB's categorical,
    string and table cannot be read: save them with cellstr, double or writetable.

    Views are held in memory in FP32, and a sparse matrix stays sparse under the default recipe. Simulated clients
    follow the run's seed, and simulating skew needs labels. A site needs at least three samples.

    Args:
        path: A .mat or .npz file, a workbook with a sheet for each view, or a folder with a table for each.
        num_clients: How many clients to simulate. By default one for every 200 samples, from 4 to 48.
        multi_view_fraction: The share of clients that hold every view; the others hold one each. By default 0.5.
        client_views: In place of that, lists of views (names, or numbers from 0) that clients are given in turn.
        dirichlet_alpha: Divide each class among its clients by a draw from Dirichlet(alpha). By default, equally.
        classes_per_client: How many classes a client holds, with at least ten samples of each. By default, all.
        size_ratio: The largest client's share of the samples over the smallest one's.
        sites: In place of simulated clients, a CSV with the columns id and site, and optionally views, as in a+c.
            Samples without ids are numbered from 0. A folder's sites.csv is taken by default.
        views: The variables or CSV files that are views, such as ``X{2}`` for an element of a cell. Like the next
            four, it is inferred by default.
        labels: The variable, CSV file or column with the labels, or none.
        mask: The variable [samples, views] that is 1 where a sample has a view.
        id_column: The column or variable that names the samples.
        samples_in: Whether a matrix has a sample in each row or in each column.
        batch_size: Samples in a training batch.
        supervised: Let training see labels, as H²-FedMVC's authors did. That is not clustering: only held-out samples
            are scored, under supervised/.
        held_out: The share of each client's samples that the supervised mode never trains on.
        skip_columns: Columns of tables that are not features. A ``*`` stands for any text.
        vertical: Each view is at a site of its own, and samples are joined by id. No view is taken away, unless an
            option that simulates clients is set. FedDMVC, FCUIF and HFMVC take a folder of tables so by default.
        encoding: That of the CSV files, such as windows-1251. By default UTF-8, or else Windows-1252.
        keep_columns: Columns that are features as they stand, though they look like ids, labels or codes.
        skip_rows: Rows of tables that are not samples: lines from 1, as in 2-3 or TABLE:2, or their first cells.
        missing_values: What stands for a missing value, such as -999, or COLUMN=99 for one column.
        categories: By column, the categories that it may hold. They are public, and any other counts for nothing.
    """

    local_options = (
        *("sites", "views", "labels", "mask", "id_column", "samples_in", "encoding"),
        *("skip_columns", "keep_columns", "skip_rows", "missing_values"),
    )
    exports: ClassVar[dict[str, str]] = {"assignments.csv": "id,cluster,confidence,views,site"}

    def __init__(
        self,
        path: str | os.PathLike | None = None,
        *,
        num_clients: int | None = None,
        multi_view_fraction: float | None = None,
        client_views: list[list[int | str]] | None = None,
        dirichlet_alpha: float | None = None,
        classes_per_client: int | None = None,
        size_ratio: float = 1.0,
        sites: str | os.PathLike | None = None,
        views: list[str] | str | None = None,
        labels: str | None = None,
        mask: str | None = None,
        id_column: str | None = None,
        samples_in: Literal["rows", "columns"] | None = None,
        batch_size: int = 4096,
        supervised: bool = False,
        held_out: float = 0.2,
        skip_columns: Several = None,
        vertical: bool = False,
        encoding: str | None = None,
        keep_columns: Several = None,
        skip_rows: Several = None,
        missing_values: Several = None,
        categories: dict[str, list[str | int | float]] | None = None,
    ) -> None:
        super().__init__()
        require_positive("data", batch_size=batch_size, held_out=held_out)
        require_rate("data", held_out=held_out)
        self.path, self._site_table = (None if p is None else Path(p).expanduser() for p in (path, sites))
        self.batch_size, self.supervised, self.held_out = batch_size, supervised, held_out
        self._scenario = Scenario(
            num_clients, multi_view_fraction, client_views, dirichlet_alpha, classes_per_client, size_ratio
        )
        self._layout = Layout.of(
            views,
            labels,
            mask,
            id_column,
            samples_in,
            skip_columns,
            keep_columns,
            skip_rows,
            missing_values,
            categories,
        )
        self.data: MultiView
        self.shares: list[Share] = []
        self.vertical, self._real_site = vertical, ""
        self.encoding, self._as_stored = encoding, False
        self._inherited: dict[str, list[str]] = {}
        self._results: dict[str, Tensors] = {}
        self._terms: dict[str, Any] = {}

    def read(self) -> MultiView:
        require(
            self.path, "data.path is not set: give a .mat or .npz file, or a folder of CSV files, with --data.path."
        )
        assert self.path is not None
        return read_multiview(self.path, self._layout)

    def setup(self, stage: str) -> None:
        if self.shares and stage != "fit":
            return
        if self.vertical and self._holding == "samples" and not getattr(self.trainer, "pooled", False):
            raise NotApplicableError(f"this method needs the views of a sample at one site. {VERTICAL_ADVICE}")
        with text_encoding(self.encoding):
            data = self.read()
        for name in self._layout.categories.keys() - {name.casefold() for view in data.views for name in view.texts}:
            require(self._real_site, f"data.categories: no view has {name} among its features.")
        self.data = data = pool_categories(data, self._minimum, self._inherited | self._layout.categories, self._hashes)
        as_held = self.vertical or (self._holding in BY_VIEW and "rows are joined on their ids" in data.notes)
        require(data.labels or not self.supervised, "data.supervised needs labels, and the data has none.")
        rng = np.random.default_rng(np.random.randint(2**31))  # the trainer has seeded the global generator
        for notice in data.notices:
            say(f"{notice[0].upper()}{notice[1:]}.")
        table = self._site_table or (list_tables(self.path).get(SITES_FILE) if self.path else None)
        if table or data.sites:
            require(
                self._scenario == Scenario(),
                f"{table or self.path} says which site holds each sample, so clients cannot be simulated as well. "
                "Remove data.num_clients and the other options of the scenario.",
            )
            with text_encoding(self.encoding):
                self.shares = own_sites(data, table)
        elif self._real_site:
            self.shares = [Share(self._real_site, np.arange(len(data)), data.present)]
            if self._scenario != Scenario():
                say("A real site is one client with all its data: data.num_clients and the like only simulate.")
        elif as_held and self._scenario == Scenario():
            self.shares = [Share("", np.arange(len(data)), data.present)]
        else:
            self.shares = self._scenario.deal(data, rng)
        check_shares(data, self.shares, whole=not self._real_site)
        multi = sum(share.present.any(0).sum() > 1 for share in self.shares)
        where = f"at {multi} multi-view and {len(self.shares) - multi} single-view clients"
        self._lay_out()
        if set(data.classes) < set(stored := self._layout.trained.get("classes", ())):  # it took NA for a class
            self.data = replace(self.data, agreed_classes=stored)
        self._protect(self.data if self._as_stored else with_common_classes(self.data, self._minimum))
        for notice in self.data.notices[len(data.notices) :]:
            say(f"{notice[0].upper()}{notice[1:]}.")
        if self._holding != "samples":
            where = (
                f"{self._present.all(1).sum()} of them with every view, at {listing((s.name for s in self.shares), 3)}"
            )
        if self.held_out != 0.2 and not self.supervised:
            warn_unused("data.held_out", "data.supervised is off")
        self._trains = np.ones(len(data), bool)
        for share in self.shares if self.supervised else ():
            count = min(round(self.held_out * len(share.rows)), len(share.rows) - MIN_GROUP)
            self._trains[rng.permutation(share.rows)[:count]] = False
        say(
            f"{len(data)} samples in views of width {listing(view.width for view in data.views)}, "
            f"{where}. " + ("SUPERVISED: training sees labels." if self.supervised else "Training sees no labels.")
        )

    def _lay_out(self) -> None:
        require(
            self._has_ids or not (self._real_site and self._holding in BY_VIEW),
            f"Samples are joined across sites by id, and {self.path} has none. Name their column with data.id_column.",
        )
        self.data, self.shares = laid_out(self.data, self.shares, self._holding, self.vertical, self._real_site)

    @property
    def _has_ids(self) -> bool:
        return any(note.startswith(("rows are joined", "the ids are")) for note in self.data.notes)

    def _protect(self, data: MultiView) -> None:
        """Training and scores get no rare values. Noise covers those in a private run, which must not look for them."""
        self._as_given = data
        self.data = data if self.private else without_rare_values(data, self._present, self._minimum)

    @property
    def _minimum(self) -> int:
        return 1 if self._as_stored else self.policy.fewest

    @property
    def _hashes(self) -> bool:
        return self.private and not self._as_stored

    def resume(self, description: dict[str, Any]) -> None:
        """Without ``reading``, nothing was left out or pooled: there was nothing, or the run is from fedcv 0.1.0."""
        self._as_stored = "reading" not in description
        if self._as_stored:
            self._layout = replace(self._layout, keep_columns=("*",), trained=description)

    def inherit(self, description: dict[str, Any]) -> None:
        """A run that starts from a model has its categories, whichever are common now."""
        kinds = (item for view in description.get("views", ()) for item in view.get("kinds", {}).items())
        self._inherited = {name.casefold(): kind for name, kind in kinds if isinstance(kind, list)}

    def _of_model(self, name: str, default: Any) -> Any:
        return getattr(getattr(self.trainer, "lightning_module", None), name, default)

    @property
    def _holding(self) -> Holding:
        """A model that can join views does so only if the data or the sites' agreement says that they are apart."""
        apart = self.vertical or self._terms.get("description", {}).get("holding") in BY_VIEW
        joins = apart and self._of_model("joins_views", False) and not getattr(self.trainer, "pooled", False)
        return "views" if joins else self._of_model("holding", "samples")

    @property
    def _present(self) -> np.ndarray:
        return present_in(self.data, self.shares)

    def offer(self, site: str) -> dict[str, Any]:
        self._real_site, self._terms = site, {}
        self.setup("fit")
        self._as_read = self._as_given, self.shares, self._holding
        return {"description": self.describe(), "links": view_links(self.shares).tolist()}

    def records(self) -> list[str]:
        return self.data.ids if self._real_site and self._has_ids else []

    def agree(self, offers: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return agree_on_views(offers, self._inherited, self._of_model("joins_views", False))

    def adopt(self, terms: dict[str, Any]) -> None:
        (data, shares, holding), agreed, self._terms = self._as_read, terms["description"], terms
        own = {view.name: view.name for view in data.views}
        views = arrange_views(data, agreed["views"], own, self.path or Path(self._real_site))
        places = np.array([[view.name == name for view in views] for name in own])
        self.data = replace(data, views=views, agreed_classes=agreed["classes"])
        self.shares = [replace(share, present=share.present @ places) for share in shares]
        if self._holding != holding:
            self._lay_out()
        self._protect(self.data)

    def describe(self) -> dict[str, Any]:
        if self._terms:
            return self._terms["description"]
        skipped = {"skipped_columns": list(self._layout.skip_columns)} if self._layout.skip_columns else {}
        held: dict[str, Any] = {} if self._holding == "samples" else {"holding": self._holding}
        if self._holding == "pool":
            held |= {"samples": len(self.data), "complete": int(self._present.all(1).sum())}
        views = [view.describe() for view in self._as_given.views]
        if self._hashes and self.data.reading is not None:  # whether a cell is empty is data
            views = [view | {"gaps": True} for view in views]
        return (
            skipped
            | held
            | self._reading()
            | {
                "views": views if self._real_site else list(map(without_free_text, views)),
                "classes": self.data.classes,
                "clients": len(self.shares),
                "supervised": self.supervised,
            }
        )

    def _reading(self) -> dict[str, Any]:
        """How the tables were read, so that the model can read new ones alike. Even empty, it tells ``resume``
        that the data was changed."""
        layout = self._layout
        found = {"views": self.data.reading, "samples_in": layout.samples_in, "encoding": self.encoding}
        given = found | {"keep_columns": list(layout.keep_columns), "missing_values": list(layout.missing_values)}
        reading = {name: value for name, value in given.items() if value}
        changed = not self._real_site and (self.data.notices or (self.private and self.data.reading is not None))
        return {"reading": reading} if (reading or changed) and not self._as_stored else {}

    def remarks(self) -> dict[str, str]:
        seen = "SUPERVISED: training saw labels, and only held-out samples are scored"
        told = self.data.notices and not self._real_site  # a site's remarks go to the server, and these count samples
        read = {"data": "; ".join(self.data.notices)} if told else {}
        if getattr(self.trainer, "pooled", False):
            read["central"] = "a method that is marked so is not federated, and was given all sites' data"
        return {"labels": seen if self.supervised else "training saw none"} | read

    def sites(self) -> list[Site]:
        usable = np.array([name not in self.spent for name in self.records()] or [True] * len(self.data))
        shares = (Share(s.name, s.rows[usable[s.rows]], s.present[usable[s.rows]]) for s in self.shares)
        return [self._site(share) for share in shares if len(share.rows)]

    def train_dataloader(self) -> Any:
        return self._site(Share("pool", np.arange(len(self.data)), self._present)).train

    def take_results(self, results: dict[str, Tensors]) -> None:
        self._results = results

    def export(self, model: LightningModule, folder: Path) -> None:
        assert isinstance(model, ClusterClient)
        columns = assignments(model, self._as_given, self.shares, self._results, self._real_site)
        self._assigned = np.array(columns["cluster"])
        if self.supervised:
            columns["supervised"] = np.where(self._trains, "trained on", "held out").tolist()
        write_table(folder / "assignments.csv", list(columns), zip(*columns.values(), strict=True))

    def details(self, model: LightningModule, observed: dict[str, Tensors]) -> dict[str, Any]:
        assert isinstance(model, ClusterClient)
        profiles = describe_clusters(self.data, self._present, self._assigned, model.found_clusters)
        return cluster_details(self.data, self.shares, model.found_clusters, observed) | {"clusters": profiles}

    def _site(self, share: Share) -> Site:
        samples = select(self.data, share.rows, share.present, self._of_model("takes_sparse", False))
        labelled = samples._replace(labels=torch.from_numpy(self.data.label_numbers()[share.rows]))
        trains = torch.from_numpy(self._trains[share.rows])
        scored = samples.rows[~trains] if self.supervised else samples.rows
        trains = trains & (samples.present.all(1) | (not self._of_model("trains_on_complete", False)))
        train = Batches(labelled if self.supervised else samples, self.batch_size, True, samples.rows[trains])
        if self._holding in BY_VIEW:
            train.keys = torch.from_numpy(keys_of(self.data.ids[row] for row in share.rows))
        return Site(
            name=share.name,
            train=train,
            samples=int(trains.sum()),
            test=Batches(labelled, _SCORING_BATCH, rows=scored) if len(scored) else None,
            groups=("supervised" if self.supervised else "",),
            fingerprint=fingerprint(samples),
            records=tuple(self.data.ids[row] for row in share.rows[trains.numpy()]) if self.records() else (),
        )
