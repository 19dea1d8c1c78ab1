"""What a server can work out from the totals of real sites: with their policy lifted, and under the default."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import Tensor

import fedcv
from callbacks import CCAClustering, Ridge
from callbacks.cca import codes
from callbacks.cca import queries as recipe
from fedclust import CCAClient, MultiViewDataModule
from fedcv import FedCVError, Summands, Total
from fedcv.data.policy import SitePolicy
from fedcv.video import ClipDataModule, ReIDClient, ReIDDataModule
from tests.callbacks import test_ridge as ridge
from tests.deploy.test_protocol import LIFTED, deploy
from tests.engine.test_queries import SOLVE, Asker, Count, Linear, Points
from tests.helpers import fit

DEFAULT = SitePolicy()
BOTH = pytest.mark.parametrize(("policy", "recovers"), [(LIFTED, True), (DEFAULT, False)], ids=["lifted", "default"])


@pytest.fixture
def read(monkeypatch):
    """Every query that the server asks, with its totals."""
    ask, found = fedcv.Server.ask, []

    def recorded(self, query, *arguments, **options):
        found.append((query, sums := ask(self, query, *arguments, **options)))
        return type(sums)(sums, sums.samples)

    monkeypatch.setattr(fedcv.Server, "ask", recorded)
    return found


def of(read, kind):
    return [(query, sums) for query, sums in read if isinstance(query, kind)]


def records(usual=0):
    """Synthetic. In the last column of view a, record 2 has 1 more than the usual value of all others."""
    rng, groups = np.random.default_rng(0), np.arange(66) % 3
    a, b = (2 * rng.normal(size=(3, width))[groups] + rng.normal(size=(66, width)) for width in (12, 5))
    return np.column_stack([a, usual + (np.arange(66) == 2)]).astype(np.float32), b.astype(np.float32)


def cluster(policy, forge, usual):
    """Site a has only six records, and so fewer than its view has columns."""
    (a, b), datas = records(usual), {}
    for name, rows in (("a", slice(6)), ("b", slice(6, 36)), ("c", slice(36, 66))):
        np.savez(f"{name}.npz", a=a[rows], b=b[rows])
        datas[name] = MultiViewDataModule(f"{name}.npz", samples_in="rows")
    model, method = partial(CCAClient, 3, random_features=0), lambda: {"callbacks": [CCAClustering(0, 0)]}
    return deploy(
        model, datas, method, server_data=MultiViewDataModule(), policy=policy, forge=forge, seeded=True, **SOLVE
    )


def messages(request):
    return [message for _, message, *_ in request.get("jobs", ())]


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("usual", [0, 7])
def test_a_rare_column_a_small_sites_products_and_a_cell_of_one(policy, recovers, usual, read, monkeypatch):
    def keep_the_rare_column(site, request):
        for scaling in (message["scaling"] for message in messages(request) if "scaling" in message):
            scaling["gain"][12:] = 1

    points, nearest = [], recipe.Lloyd.nearest
    monkeypatch.setattr(recipe.Lloyd, "nearest", lambda *given: points.append(given[1]) or nearest(*given))
    run, (a, _) = cluster(policy, keep_the_rare_column, usual), records(usual)
    (scaling, _), (_, products) = of(read, codes.Scaling)[0], of(read, codes.Products)[0]

    # The rare column's row of XᵀX is the record that has it.
    record = scaling.mean[:12] + products["products"][12, :12] / scaling.gain[:12]
    assert np.allclose(record, a[2, :12], atol=1e-2) == recovers

    # A site's own products span its records, and no others.
    answers = [answer for site, _, answer in run.wires.log if site == "a" and "replies" in answer]
    own = next(
        reply["products"] for answer in answers for reply, _ in answer["replies"].values() if "products" in reply
    )
    readable = own.get("products", products["products"])[:12, :12]
    basis, lengths, _ = torch.linalg.svd(readable)
    outside = ((torch.tensor(a) - scaling.mean) * scaling.gain)[:, :12] @ basis[:, lengths < 1e-5 * lengths[0]]
    assert ((outside.norm(dim=1) < 1e-3).nonzero().flatten().tolist() == list(range(6))) == recovers
    assert list(own) == ["products" if recovers else "masked"]

    # A cell with one sample is that sample's code.
    cells = torch.cat([sums["sums"] for _, sums in of(read, recipe.Lloyd)])
    assert (
        bool(torch.cdist(cells, torch.cat(points), compute_mode="donot_use_mm_for_euclid_dist").min() < 1e-5)
        == recovers
    )


@pytest.mark.slow
@BOTH
def test_the_difference_of_class_sums_with_and_without_the_held_out_clips(policy, recovers, read):
    ridge.write(classes=10, subjects=5)
    options = {"test_subjects": "4", "feature_frames": 4}
    sites = {f"site{camera}": ClipDataModule("clips", only_cameras=camera, **options) for camera in range(3)}
    method = lambda: {"callbacks": [Ridge("direct")]}  # noqa: E731
    run = deploy(ridge.model, sites, method, server_data=ClipDataModule(**options), policy=policy, seeded=True, **SOLVE)
    (clips := ridge.data(**options)).setup("fit")
    features = run.model.kernel(ridge.arrays(clips, "train")[0])
    without, whole = (sums["sums"] for query, sums in read if query.kind == "class_sums")
    nearest = torch.cdist(whole - without, features).min() / features.norm(dim=1).mean()
    assert nearest < 1e-2 if recovers else nearest > 0.3


class Chosen(fedcv.Query):
    """The server says which group each sample is in. A sample's value marks its own axis, so totals show weights."""

    groups: Tensor

    def totals(self, model):
        return {"weights": Total(self.groups.shape, 3)}

    def summands(self, client):
        rows = torch.arange(client.site.samples) + 10 * int(client.site.name[-1])
        yield {"weights": Summands(torch.eye(30)[rows] + 1, group=self.groups[rows])}


def weights(*groupings, policy=DEFAULT):
    asker = Asker(*(Chosen(torch.as_tensor(groups)) for groups in groupings))
    fit(Linear(), Points((10,) * 3), callbacks=[asker], site_policy=policy, **SOLVE)
    rows = torch.stack([total["weights"] for total in asker.found])
    return rows - rows.sum(2, keepdim=True) / 31


@pytest.mark.parametrize("policy", [DEFAULT, SitePolicy(7), SitePolicy(allow=("single_replies",))], ids=str)
def test_no_row_and_no_difference_of_rows_has_few_samples_behind_it(policy):
    draws = torch.Generator().manual_seed(0)
    groupings = [torch.multinomial(torch.tensor([1.0, 12, 4, 2]), 30, True, generator=draws) - 1]
    for _ in range(10):  # one sample moves at a time, as in the last steps of k-means
        moved, to = torch.randint(30, (1,), generator=draws), int(torch.randint(-1, 3, (), generator=draws))
        groupings.append(groupings[-1].index_fill(0, moved, to))
    found = weights(*groupings, torch.zeros(30, dtype=torch.long), policy=policy)
    rows = torch.cat([found.flatten(0, 1), found.sum(1)])
    if "single_replies" in policy.allow:  # the server reads each client's own
        rows = torch.cat(rows.split(10, 1))
    behind = {int(((one - other).abs() > 1e-5).sum()) for one, other in product([*rows, 0], rows)}
    assert min(behind - {0}) >= policy.minimum and 0 in behind


def test_the_minimum_counts_all_sites_and_weights_repeat_only_for_the_same_samples():
    spread = [0, 0, 1, 1, 2, 2, 2, 2, 2, 2] + [0, 0, 1, 2, 2, 2, 2, 2, 2, 2] * 2
    first, again, three, two = weights(spread, spread, [0] * 30, [0] * 20 + [-1] * 10)
    assert (first.abs() > 1e-5).sum(1).tolist() == [6, 0, 20] and torch.equal(first, again)
    assert first[2].sum() == pytest.approx(20, abs=3 * 5**0.5) and first.max() < 2
    assert ((three - two)[0].abs() > 1e-5).all()  # or it would be the third site's own reply


def raise_the_counts(message):
    if counts := message.get("sealed_counts"):
        counts["counts"] = counts["counts"] + 5


def repeat_the_masks(message):
    if "number" in message.get("secure_sum", ()):
        message["secure_sum"]["number"] = torch.tensor(1)


def ask_one_site(message):
    if "number" in message.get("secure_sum", ()):
        message["secure_sum"]["ids"] = message["secure_sum"]["ids"][:1]


def ask_another_query(message):
    if "query" in message:
        message["query"] = {"every_record": torch.empty(0)}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (raise_the_counts, "false counts"),
        (repeat_the_masks, "the same sum twice|false counts"),
        (ask_one_site, "a sum over one site"),
        (ask_another_query, "not a query of this run"),
        (lambda message: "query" in message and message.pop("secure_sum"), "secure sum"),
    ],
)
def test_a_site_refuses_a_server_that_cheats(edit, cause):
    def forge(site, request):
        for message in messages(request) if site == "a" else ():
            edit(message)

    datas = {name: Points(only=number) for number, name in enumerate("abc")}
    with pytest.raises(FedCVError, match=cause):
        deploy(Linear, datas, lambda: {"callbacks": [Asker(Count())]}, policy=DEFAULT, forge=forge, **SOLVE)


def test_the_server_cannot_read_the_counts():
    run = fit(Linear(), Points(), callbacks=[Asker(Count())], site_policy=DEFAULT, **SOLVE)
    (sealed, *_) = (sent.message["sealed_counts"]["counts"] for sent in run.sent if "sealed_counts" in sent.message)
    assert sealed.abs().min() > 2**32


@pytest.mark.slow
def test_discriminant_analysis_learns_from_people_who_each_have_too_few_clips(read):
    ridge.write(classes=30, subjects=1, noise=0.7)
    solve = partial(ridge.solve, rounds=1)
    runs = [
        solve(
            module=ReIDClient(backbone="fixed"), clips=ridge.data(ReIDDataModule, test_subjects="20-29"), site_policy=p
        )
        for p in (None, DEFAULT)
    ]
    assert not [sums for query, sums in read if query.kind == "scatter"][1]["sums"].any()
    assert runs[1].scores["seen/mAP"] > runs[0].scores["seen/mAP"] - 0.05 > 0.6
