"""The default recipe: many candidate solutions, and a choice among them without labels."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from callbacks.cca import judging
from callbacks.cca.candidates import Candidate, Candidates
from callbacks.cca.copies import JointMoment, column_names, find_copies
from callbacks.cca.counts import PLAIN_RULE, SHARED_RULE, choose_count
from callbacks.cca.features import Features
from callbacks.cca.holders import Holders
from callbacks.cca.search import Clustering, Search
from callbacks.cca.solver import SIGNIFICANT, CCAClustering
from callbacks.cca.starts import Start, counting_starts, plain_starts, shared_starts
from fedclust import CCAClient
from fedcv import Server
from fedcv.errors import listing

_log = logging.getLogger("fedcv")
_SURELY_SHARED = 3.0  # in standard errors
_WEAK, _CONFIRMED = 0.45, 0.9  # agreements
_CHANCE, _APART = -0.1, 0.5  # separations
_USUAL_COUNT, _TESTED_COUNT = 10, 4


class CCAEnsemble(CCAClustering):
    """``CCAClustering`` from many starts, which suits clusters of unequal size, and views that share little.

    1. A column that is in two views is left out of the later one.
    2. Up to 16 candidates start from the same anchors, and are refined. A candidate's merit grows with the views'
       agreement, the variance that it explains, and its samples' margins. The best ones vote on each sample.
    3. If the views hardly agree, k-means on each view and on the joined views compete with that result.
    4. If the clusters are little further apart than the parts of one Gaussian cloud would be, it warns.

    With auto, the count is chosen as ``counts.evidence`` describes. Under differential privacy it is ``CCAClustering``.

    Args:
        steps: How often a candidate's samples are reassigned. With 0, there is only k-means, under the linear form.
        repeats: How many halves are clustered, from the best candidate's start. With 0, stability is not measured.
    """

    queries = (*CCAClustering.queries, *judging.QUERIES, JointMoment)

    def __init__(self, steps: int = 3, repeats: int = 2) -> None:
        super().__init__(steps, repeats)

    def _kernelise(self, holders: Holders, features: Features, search: Search) -> None:
        model = holders.server.model
        assert isinstance(model, CCAClient)
        self.findings["copies"] = []
        for view, copies in find_copies(holders, model).items():
            features.leave_out(view, list(copies))
            for column, (other, first) in copies.items():
                original = self._names[other], column_names(model, other)[first]
                self.findings["copies"].append([*original, self._names[view], column_names(model, view)[column]])
        super()._kernelise(holders, features, search)

    def _choose_count(self, holders: Holders, search: Search, samples: int) -> None:
        if not self.steps:
            super()._choose_count(holders, search, samples)
            return
        candidates = self._candidates(holders, _USUAL_COUNT)

        def best_of(count: int) -> Candidate:
            if self._shares:
                return max((candidates.make(s, count) for s in counting_starts(self._forms)), key=lambda one: one.merit)
            plain = (candidates.separate(candidates.make(start, count)) for start in plain_starts(self._names))
            return max(plain, key=self._standing)

        count, table = choose_count(best_of, samples)
        self.findings |= {"count": count, "count_evidence": [[row["count"], row["evidence"]] for row in table]}
        self.findings |= {"count_table": table, "count_rule": SHARED_RULE if self._shares else PLAIN_RULE}

    def _cluster(self, holders: Holders, features: Features, search: Search) -> None:
        if not self.steps:
            super()._cluster(holders, features, search)
            return
        candidates = self._candidates(holders, count := self.findings["count"])
        tried = [candidates.make(start, count, n) for n, start in enumerate(shared_starts(self._forms, count))]
        finalists = [voted := candidates.separate(candidates.vote(tried, len(tried)))]
        if not self._shares or voted.agreement < _WEAK:
            for number, start in enumerate(plain_starts(self._names), len(tried) + 1):
                finalists.append(candidates.separate(candidates.make(start, count, number)))
        best = max(finalists, key=self._standing)
        self._keep(holders, features, search, candidates.finish(best), 4 * self.steps)
        confirmed = self._shares and best.agreement > _CONFIRMED
        self.findings |= {
            "wide": False,
            "start": self._starts().index(best.start),
            "separation": best.separation,
            "chance": (best.separation or 0) < _CHANCE and not confirmed,
            "candidates": [self._measures(one, one is voted, one is best) for one in (*tried, *finalists)],
        }
        if warning := self._warning():
            _log.warning("%s.", warning[0].upper() + warning[1:])

    def _halves(self, holders: Holders, search: Search) -> Iterator[Clustering]:
        if not self.steps or self.findings.get("unlinked_cluster"):
            yield from super()._halves(holders, search)
            return
        candidates = self._candidates(holders, self.findings["count"])
        for half in range(self.repeats):
            candidates.half = half
            yield candidates.solve(self._starts()[self.findings["start"]], self.findings["count"])

    def _starts(self) -> list[Start]:
        return [*shared_starts(self._forms, self.findings["count"]), *plain_starts(self._names)]

    def _candidates(self, holders: Holders, scale: int) -> Candidates:
        if "shares" not in self.findings:
            self.findings["shares"] = len(self._names) > 1 and self._test_sharing(holders)
        sharing = [self._shares and name not in self._lonely for name in self._names]
        return Candidates(holders, self.found, sharing, scale, self.steps)

    def _test_sharing(self, holders: Holders) -> bool:
        """Whether the views have anything in common.

        Held-out directions miss that among few samples in wide views. So it also counts if the other views can predict
        the clusters of one view alone. These are not refined, for refinement makes even noise agree.
        """
        if max(self.findings["shared"].values()) >= _SURELY_SHARED:
            return True
        count = _TESTED_COUNT if self._auto else self.findings["count"]
        plain = Candidates(holders, self.found, [True] * len(self._names), count, steps=0)
        alone = (plain.make(start, count) for start in plain_starts(self._names)[:-1])
        return any(one.table.any() and one.agreement > 0.1 + 2 / max(1, plain.linked) ** 0.5 for one in alone)

    @property
    def _shares(self) -> bool:
        return self.findings["shares"]

    @property
    def _lonely(self) -> list[str]:
        """The views that show nothing of what the others share."""
        scores = self.findings.get("shared", {})
        return [name for name, z in scores.items() if z < min(SIGNIFICANT, max(scores.values()) / 3)]

    def _standing(self, one: Candidate) -> tuple[float, float]:
        """Where the views share something, agreement decides among candidates whose clusters are clearly apart."""
        separation = one.separation or 0.0
        apart = math.exp(min(max(separation, -_APART), _APART))
        return round((one.agreement + 0.1) * apart, 3) if self._shares else 0.0, separation

    def _measures(self, one: Candidate, voted: bool, chosen: bool) -> dict[str, Any]:
        names = ("agreement",) * (len(self._names) > 1) + ("explained", "margin", "merit")
        names += ("vote" if one.vote else "separation",)
        measures = {name: round(value, 3) for name in names if (value := getattr(one, name)) is not None}
        return {"name": "their vote" if voted else one.start.name} | measures | {"chosen": chosen}

    def _reason(self) -> str:
        if "start" not in self.findings:
            return super()._reason()
        start, tried = self._starts()[self.findings["start"]], self.findings["candidates"]
        if start.centroids:
            cause = "the views agree on little" if len(self._names) > 1 else "its clusters are the furthest apart"
            return f", by {start.name}, because {cause}"
        voters, others = sum("vote" in one for one in tried), len(shared_starts(self._forms, self.findings["count"]))
        return f", by a vote of the best {voters} of {others} candidates"

    def _warning(self) -> str:
        found = self.findings
        if "start" not in found:  # it depends on the clusters
            return "" if self.steps else super()._warning()
        lonely = ""
        if len(self._names) > 1 and not self._shares:
            lonely = "the views share no structure that shows on held-out samples, so none confirms another's clusters"
        elif self._lonely:
            lonely = f"no structure in common with the other views shows in {listing(self._lonely)}"
        if not found["chance"]:
            return lonely
        chance = (
            f"these clusters are little better than chance: their separation is {found['separation']:.2f} nats, as if "
            "one cloud of samples had been cut into pieces, so they may be arbitrary"
        )
        return f"{chance}. Also, {lonely}" if lonely else chance

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        super().on_summary(server, summary)
        if copies := self.findings.get("copies"):
            pairs = (f"{column} of {view} repeats {first} of {other}" for other, first, view, column in copies)
            summary["remarks"]["copies"] = f"{listing(pairs)}. Such a column counts only in the earlier view"
