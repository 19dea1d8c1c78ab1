"""The recipe's stages, and its account of what it found."""

import logging
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule

from callbacks.cca import codes, private, profiles, queries, vertical
from callbacks.cca.directions import SharedDirections
from callbacks.cca.features import Features
from callbacks.cca.holders import Holders
from callbacks.cca.search import Clustering, Search
from callbacks.cca.site import KERNEL, LINEAR, survey
from fedclust import CCAClient
from fedclust.data.scenarios import MIN_GROUP
from fedcv import Client, Query, Server, Solver, Tensors
from fedcv.errors import listing, require, require_non_negative

_log = logging.getLogger("fedcv")
_COUNTS = (*range(2, 13), 14, 16, 18, 20, 25, 30, 40, 50)
_LINKED_A_CLUSTER = 10  # with fewer, the views can agree on a cluster by chance
_PATIENCE, _REWEIGHINGS = 6, 2
_HARDLY_LINKED = 0.2
SIGNIFICANT = 2.0
_STAGES, _SURVEY = 5, "cca/views"


class CCAClustering(Solver):
    """Finds what the views have in common, clusters it, and lets each view learn those clusters.

    1. Each view is scaled by rules on its columns' sums, and reduced to principal components: its linear code.
    2. The principal components of their random Fourier features are its kernel code.
    3. For each form, the covariances between the views' codes give the shared directions. If the samples that link
       views are not like the rest, they are reweighed. With auto, each count of clusters is tried, and the one with the
       highest silhouette × information is kept.
    4. k-means runs in those directions, and each view then learns the clusters by ridge regression, in turns with
       reassigning the samples. The form whose views then say most about each other's choice is kept.
    5. It clusters random halves of the samples, to see which clusters come back.

    Each of these is one round, and the last round of the phase does all that are left.
    Under differential privacy, a dozen noisy sums take their place, in one round.
    ``CCAEnsemble``, which the shipped configs use, extends it to clusters of unequal size and views that share little.

    Args:
        steps: How often the samples are reassigned. With 0, the clusters are those of k-means, under the linear form.
        repeats: How many halves are clustered. With 0, stability is not measured.
    """

    saved = ("clients", "stages_done", "held", "found", "findings")
    provides = ("cluster scores",)
    single_replies = ("views",)
    queries: ClassVar[tuple[type[Query], ...]] = (
        *codes.QUERIES,
        *queries.QUERIES,
        *private.QUERIES,
        profiles.ClusterColumns,
    )

    def __init__(self, steps: int = 8, repeats: int = 2) -> None:
        require_non_negative("CCAClustering", steps=steps, repeats=repeats)
        self.steps, self.repeats = steps, repeats

    def setup(self, model: LightningModule) -> None:
        name = type(self).__name__
        require(isinstance(model, CCAClient), f"{name} needs fedclust.CCAClient: use --config multiview.")
        assert isinstance(model, CCAClient)
        self._names = [view["name"] for view in model.description["views"]]
        self._forms = (LINEAR, KERNEL) if model.hparams["random_features"] and self.steps else (LINEAR,)
        self._views, self._auto = range(len(self._names)), model.hparams["num_clusters"] == "auto"
        self._count = model.num_clusters
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.stages_done = 0
        self.held: dict[int, list[int]] = {}
        self.found: Tensors = {}
        self.findings: dict[str, Any] = {"count": self._count}

    def covered(self, unit: str) -> tuple[str, ...]:
        return ()

    def on_request(self, client: Client) -> None:
        if client.exchange == _SURVEY:
            client.send("views", {"held": survey(client)})
        vertical.answer(client)
        profiles.answer(client)

    def on_score_start(self, client: Client) -> None:
        vertical.recall_clusters(client)

    def due(self, server: Server) -> bool:
        return self.stages_done < (1 if server.plan.private else _STAGES)

    def solve(self, server: Server) -> None:
        assert isinstance(server.model, CCAClient)
        joining = vertical.Joining(server) if server.model.is_vertical else None
        if server.plan.private:
            self.findings["scaling"] = private.PrivateClustering(server).run()
            self.stages_done = 1
            return
        holders, rounds = Holders(server, self.held), server.plan.locate(server.round)[1] + 1
        stages = self._reduce, self._kernelise, self._link, self._cluster, self._repeat
        for stage in stages[self.stages_done : None if joining or rounds == server.phase.rounds else rounds]:
            stage(holders, Features(holders, server.model, self.found), Search(holders, self.found, len(self._views)))
            self.stages_done += 1
            holders = joining.holders() if joining else holders
        if joining:
            joining.assign()
        if server.plan.policy is not None and not self.due(server):
            self.findings["profiles"] = profiles.describe(server, self.held)

    def _reduce(self, holders: Holders, features: Features, search: Search) -> None:
        server = holders.server
        samples, count = sum(server.samples.values()), 2 if self._auto else self.findings["count"]
        fewest = max(MIN_GROUP, holders.minimum)
        require(fewest * count <= samples, f"model.num_clusters: {samples} samples are too few for {count} clusters.")
        like = {"views": {"held": torch.zeros(len(self._views), dtype=torch.bool)}}
        replies = dict(server.exchange(_SURVEY, like, server.present))
        server.leave_out(server.samples.keys() - replies.keys())
        for client_id, reply in replies.items():
            if views := reply["views"]["held"].nonzero().flatten().tolist():
                self.held[client_id] = views
        require(self.held, f"No client that answers has {MIN_GROUP} samples with the same view.")
        self.findings["scaling"] = {self._names[view]: features.scale(view) for view in self._views}
        for view in self._views:
            features.reduce(view)

    def _kernelise(self, holders: Holders, features: Features, search: Search) -> None:
        for view in self._views if KERNEL in self._forms else ():
            features.kernelise(view)

    def _link(self, holders: Holders, features: Features, search: Search) -> None:
        shared = [SharedDirections(self.found, form, len(self._views)) for form in self._forms]
        for directions in shared:
            directions.measure(holders, self.findings["count"])
        if len(self._views) > 1:
            scores = map(max, zip(*(directions.evidence() for directions in shared), strict=True))
            self.findings["shared"] = {name: round(z, 1) for name, z in zip(self._names, scores, strict=True)}
            if warning := self._warning():
                _log.warning("%s.", warning[0].upper() + warning[1:])
        count = 10 if self._auto else self.findings["count"]
        self.findings["skewed"] = bool(self.steps) and shared[0].skewed(holders.minimum)
        for _ in range(_REWEIGHINGS * self.findings["skewed"]):
            search.reweigh(LINEAR, count)
            for directions in shared:
                directions.measure(holders, self.findings["count"])
        if self._auto:
            self._choose_count(holders, search, shared[0].linked)

    def _choose_count(self, holders: Holders, search: Search, samples: int) -> None:
        """More clusters always carry more information, and fewer are always better apart."""
        counts = [count for count in _COUNTS if count <= max(4, samples // _LINKED_A_CLUSTER)]
        steps, linked, evidence = min(self.steps, 4), len(self._views) > 1, dict[int, float]()
        probe = counts[min(len(counts) - 1, _PATIENCE)]
        form = max((search.cluster(form, probe, steps, False) for form in self._forms), key=_merit).form
        for number, count in enumerate(counts):
            found = search.cluster(form, count, steps, False)
            evidence[count] = found.silhouette * (found.information if linked and steps else 1)
            self.findings["count"] = best = max(evidence, key=evidence.__getitem__)
            if number >= counts.index(best) + _PATIENCE and count >= 12:
                break
        self.findings["count_evidence"] = [[count, round(value, 4)] for count, value in evidence.items()]

    def _cluster(self, holders: Holders, features: Features, search: Search) -> None:
        count, starts = self.findings["count"], (False, True) if self.steps else (False,)
        tried = [(search.cluster(form, count, self.steps, wide), wide) for form in self._forms for wide in starts]
        best, wide = max(tried, key=lambda pair: _merit(pair[0]))
        self._keep(holders, features, search, best, self.steps + self.steps // 2)
        information = {form: max(round(c.information, 3) for c, _ in tried if c.form == form) for form in self._forms}
        self.findings |= {"wide": wide, "information": information}

    def _keep(self, holders: Holders, features: Features, search: Search, best: Clustering, steps: int) -> None:
        """Put a solution in the model; or, under skew, one with a cluster that only single-view clients have."""
        if self.findings["skewed"] and best.count > 2 and best.least_linked > 2 * _HARDLY_LINKED:
            other = search.with_unlinked_cluster(LINEAR, best.count, steps)
            self.findings["unlinked_cluster"] = other.least_linked < _HARDLY_LINKED
            best = other if self.findings["unlinked_cluster"] else best
        for view, weights in enumerate(best.weights):
            features.put_readout(view, best.form, weights, best.thresholds(view))
        self.found |= {f"weights/{view}": weights for view, weights in enumerate(best.weights)}
        self.found |= {f"terms/{view}": terms for view, terms in enumerate(best.terms)}
        axes = torch.eye(len(holders.server.weights["centres"]))
        axes[best.count :] = 0
        holders.server.put({"centres": axes, "sharpness": torch.tensor(best.sharpness)})
        self.findings |= {"form": best.form, "agreement": round(best.agreement, 4)}

    def _repeat(self, holders: Holders, features: Features, search: Search) -> None:
        if self.repeats:
            weights = [self.found[f"weights/{view}"] for view in self._views]
            terms = [self.found[f"terms/{view}"] for view in self._views if f"terms/{view}" in self.found]
            indices = search.stability(Clustering(self.findings["form"], weights, terms), self._halves(holders, search))
            self.findings["stability"] = [round(index, 3) for index in indices.tolist()]

    def _halves(self, holders: Holders, search: Search) -> Iterator[Clustering]:
        form, count, wide = (self.findings[name] for name in ("form", "count", "wide"))
        return (search.cluster(form, count, self.steps, wide, half) for half in range(self.repeats))

    def _reason(self) -> str:
        """Why this solution was kept."""
        if len(self._forms) > 1 and len(self._views) > 1:
            nats = self.findings["information"]
            compared = " and ".join(f"{value:.2f} nats under the {form} form" for form, value in nats.items())
            return f", because one view's cluster says most about the others' there: {compared}"
        single = ", because its silhouette is higher. With one view, nothing can confirm the clusters"
        return single if len(self._forms) > 1 else ""

    def _warning(self) -> str:
        lonely = [name for name, z in self.findings.get("shared", {}).items() if z < SIGNIFICANT]
        if len(lonely) == len(self._names):
            return "the views share no structure that shows on held-out samples, so these clusters may be arbitrary"
        return f"no structure in common with the other views shows in {listing(lonely)}" if lonely else ""

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        found, remarks = dict(self.findings), summary["remarks"]
        if "scaling" in found:
            remarks["scaling"] = "; ".join(f"{name}: {how}" for name, how in found["scaling"].items())
        if "form" not in found:
            return
        if "profiles" in found:
            summary["clusters"] = found.pop("profiles")
        summary["clustering"] = found
        remarks["recipe"] = f"the {found['form']} form"
        if found.get("unlinked_cluster"):
            remarks["recipe"] += ", with one cluster that few samples with several views have, matched by elimination"
        else:
            remarks["recipe"] += self._reason()
        if found["skewed"]:
            remarks["skew"] = "the samples that have several views are not like the others, so they were reweighed"
        if self._auto:
            (first, _), *_, (last, _) = found["count_evidence"]
            remarks["clusters"] = f"{found['count']}, for which the evidence is strongest from {first} to {last}"
            remarks["clusters"] += ". It is still rising there, so set the count yourself" * (found["count"] == last)
        if indices := found.get("stability"):
            weak = [number for number, index in enumerate(indices) if index < 0.6]
            remarks["stability"] = (
                f"a mean Jaccard index of {sum(indices) / len(indices):.2f} with halves of the samples"
            )
            remarks["stability"] += f"; it is below 0.6 for cluster {listing(weak)}" if weak else ""
        if absent := sorted(server.samples.keys() - self.held.keys()):
            remarks["left out"] = f"client {listing(absent)} did not take part in every step"
        if warning := self._warning():
            remarks["warning"] = warning


def _merit(found: Clustering) -> tuple[float, float]:
    """Rounded, so that the order in which sites were summed does not decide a tie."""
    return round(found.information, 4), round(found.silhouette, 4)
