"""Queries and solvers: the sums themselves, clients that drop out, and the guide's solver under every protection."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from callbacks import ClientDP, SampleDP, SecureSum
from fedcv import FedCVError, Phase, Summands, Total
from fedcv.data.policy import SitePolicy
from fedcv.testing import check_callback
from tests.deploy.test_protocol import deploy
from tests.engine.extensions import from_the_guide
from tests.helpers import Tapped, fit

SOLVE = {"phases": [Phase(train=False)], "rounds": None, "wire": "fp32"}


class Linear(LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def embed(self, batch):
        return batch


class Points(fedcv.FederatedDataModule):
    """Synthetic points about three axes. ``only`` is a real site's share."""

    def __init__(self, sizes=(30, 40, 50), only=None, batch_size=16):
        super().__init__()
        draws = torch.Generator().manual_seed(0)
        self.labels = torch.randint(3, (sum(sizes),), generator=draws)
        self.x = torch.eye(3, 4)[self.labels] + 0.2 * torch.randn(sum(sizes), 4, generator=draws)
        self.rows, self.only, self.batch_size = torch.arange(sum(sizes)).split(sizes), only, batch_size

    def sites(self):
        return [
            fedcv.Site(
                f"client {i}", DataLoader(TensorDataset(self.x[rows], self.labels[rows]), self.batch_size), len(rows)
            )
            for i, rows in enumerate(self.rows)
            if self.only in (None, i)
        ]


class Everything(fedcv.Query):
    scale: Tensor
    left_out: int
    numbers: list[float]
    by_key: dict[int, Tensor]
    nothing: None

    def totals(self, model):
        return {
            "plain": Total((4,), dtype=torch.float64),
            "sparse": Total((4,)),
            "masked": Total(),
            "rows": Total((4,), 3),
            "outer rows": Total((4, 2), 3),
            "gram": Total((4, 4), 3, pooled=True, symmetric=True),
        }

    def summands(self, client):
        assert (self.numbers, list(self.by_key), self.nothing) == ([0.1, 2], [7], None)
        for x, labels in client.batches():
            x, groups = x * self.scale, labels.where(labels != self.left_out, -1)
            ruined = x.where(groups[:, None] >= 0, torch.nan)
            yield {
                "plain": x,
                "sparse": x.to_sparse(),
                "masked": Summands(ruined[:, 0], group=groups >= 0),
                "rows": Summands(ruined, group=groups),
                "outer rows": Summands(ruined, x[:, :2], groups),
                "gram": Summands(ruined, ruined, groups),
            }


class Asker(fedcv.Solver):
    def __init__(self, *asked):
        self.asked, self.queries, self.attempts = asked, tuple({type(query) for query in asked}), []

    def solve(self, server):
        self.found = [server.ask(query) for query in self.asked]
        self.attempts.append([total.samples for total in self.found])


class Count(fedcv.Query):
    """A client also counts how often its answer has been accepted."""

    bound = 1.0

    def totals(self, model):
        return {"count": Total()}

    def summands(self, client):
        client.state["asked"]["times"] = client.state["asked"].get("times", torch.tensor(0)) + 1
        yield {"count": torch.ones(client.site.samples)}


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(1, 7), st.integers(0, 3), st.booleans())
def test_totals_are_those_of_pooled_data_however_it_is_dealt_and_batched(sizes, batch_size, left_out, secure):
    data, query = (
        Points(sizes, batch_size=batch_size),
        Everything(torch.tensor(2.0), left_out, [0.1, 2], {7: torch.ones(1)}, None),
    )
    fit(Linear(), data, callbacks=[asker := Asker(query), *[SecureSum()] * secure], **SOLVE)
    x, members = 2 * data.x, torch.eye(3)[data.labels] * (data.labels != left_out)[:, None]
    expected = {
        "plain": x.sum(0).double(),
        "sparse": x.sum(0),
        "masked": members.sum(1) @ x[:, 0],
        "rows": members.T @ x,
        "outer rows": torch.einsum("nk,na,nb->kab", members, x, x[:, :2]),
        "gram": torch.einsum("nk,na,nb->ab", members, x, x),
    }
    torch.testing.assert_close(dict(asker.found[0]), expected, atol=1e-4, rtol=1e-5)
    assert (asker.found[0].samples, asker.found[0].noise) == (sum(sizes), 0)


def lose(monkeypatch, is_lost):
    """``is_lost`` is given a call, a client, and how many counts that client has sent."""
    deliver, sent = Tapped.deliver, dict.fromkeys(range(3), 0)

    def lossy(self, call, messages):
        for site, reply in deliver(self, call, messages):
            sent[site] += "count" in reply
            if not is_lost(call, site, sent[site]):
                yield site, reply

    monkeypatch.setattr(Tapped, "deliver", lossy)


@pytest.mark.parametrize("protection", [{}, {"secure": True}, {"site_policy": SitePolicy()}], ids=str)
def test_a_solver_starts_again_without_a_client_that_drops_out_and_again_when_it_is_back(protection, monkeypatch):
    lose(monkeypatch, lambda call, site, counts: site == 1 and counts >= 2 and call.round < 3)
    asker, options = Asker(Count(), Count(), Count()), dict(protection)
    callbacks = [asker, *[SecureSum()] * options.pop("secure", False)]
    fit(Linear(), Points(), callbacks=callbacks, **SOLVE | options | {"rounds": 4})
    assert asker.attempts == [[120, 80, 80], [80] * 3, [120] * 3]
    assert [float(total["count"]) for total in asker.found] == pytest.approx(
        [120] * 3, abs=7 * ("site_policy" in options)
    )


def test_a_secure_sum_that_lacks_a_reply_once_is_asked_again_and_no_client_acts_twice(monkeypatch):
    lose(monkeypatch, lambda call, site, counts: site == 1 and counts == 2 and call.exchange == "count")
    run = fit(Linear(), Points(), callbacks=[asker := Asker(Count(), Count()), SecureSum()], **SOLVE)
    assert asker.attempts == [[120, 120]] and [int(run.state(i)["asked"]["times"]) for i in range(3)] == [2] * 3


def test_a_private_solver_keeps_its_totals_and_shares_out_what_a_failed_sum_has_left(monkeypatch):
    class Halves(Asker):
        def solve(self, server):
            self.found = [server.ask(Count(), share=0.5) for _ in range(2)]

    lose(monkeypatch, lambda call, site, counts: site == 1 and counts >= 1 and call.round == 1)
    fit(Linear(), Points(), callbacks=[asker := Halves(Count()), SecureSum(), SampleDP()], **SOLVE)
    assert [(total.samples, total.share) for total in asker.found] == [(80, 0.25)] * 2
    assert all(abs(total["count"] - 80) < 6 * total.noise for total in asker.found)


def exact(data):
    x = nn.functional.normalize(data.x, dim=1)
    return torch.linalg.solve(x.T @ x + 0.1 * torch.eye(4), x.T @ torch.eye(3)[data.labels]).T


@pytest.mark.parametrize(
    ("others", "within"), [(list, 1e-5), (lambda: [SecureSum()], 1e-5), (lambda: [SampleDP(), SecureSum()], 0.15)]
)
def test_the_guides_solver_runs_plainly_under_a_secure_sum_and_with_noise(others, within):
    data = Points((300, 400, 500), batch_size=200)
    run = fit(Linear(), data, callbacks=[from_the_guide("LeastSquares")(), *others()], **SOLVE)
    error = (run.model.head.weight - exact(data)).abs().max()
    assert error < within and (within < 0.1 or (error > 1e-4 and run.summary["privacy"]["epsilon"] == 8))


def test_the_guides_solver_runs_on_real_sites_under_their_default_policy():
    sizes, solver = (300, 400, 500), from_the_guide("LeastSquares")
    datas = {name: Points(sizes, number, 200) for number, name in enumerate("abc")}
    run = deploy(Linear, datas, lambda: {"callbacks": [solver()]}, policy=SitePolicy(), seeded=True, **SOLVE)
    assert run.summary["protection"] == ["secure_sum", "minimum_count"]
    torch.testing.assert_close(run.model.head.weight.data, exact(Points(sizes)), atol=0.02, rtol=0)


@pytest.mark.slow
def test_the_guides_solver_passes_the_common_checks():
    check_callback(from_the_guide("LeastSquares")(), model=Linear(), datamodule=Points(), phases=SOLVE["phases"])


@pytest.mark.slow
def test_noise_for_whole_clients_leaves_totals_in_units_of_samples():
    fit(Linear(), Points((10,) * 3), callbacks=[asker := Asker(Count()), ClientDP(50)], **SOLVE)
    assert 0 < asker.found[0].noise < 3 and asker.found[0]["count"] == pytest.approx(30, abs=5 * asker.found[0].noise)


class Misshapen(Count):
    def summands(self, client):
        yield {"count": torch.ones(client.site.samples, 2)}


class Some(Count):
    def summands(self, client):
        yield {"count": torch.ones(3)}


class Unbounded(Count):
    bound = None


class Worded(Count):
    text: str


@pytest.mark.parametrize(
    ("callbacks", "options", "cause"),
    [
        (lambda: [Asker(Misshapen())], {}, r"count the shape \(2,\), but its totals are count \(\)"),
        (lambda: [Asker(Some())], {"site_policy": SitePolicy()}, "leave some out with Summands.group"),
        (lambda: [Asker(Worded("a"))], {}, "Worded.text is a str"),
        (lambda: [Asker(Unbounded()), SampleDP()], {}, "no query of Asker has a bound"),
        (lambda: [Asker(Count(), Count()), SampleDP()], {}, "Give each server.ask its share"),
        (
            lambda: [asker := Asker(Count()), setattr(asker, "queries", ())][:1],
            {},
            "list Count in the callback's queries",
        ),
    ],
)
def test_mistakes(callbacks, options, cause):
    with pytest.raises(FedCVError, match=cause):
        fit(Linear(), Points(), callbacks=callbacks(), **SOLVE, **options)
