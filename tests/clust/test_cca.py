"""The default recipe. Its mathematics is checked against scikit-learn and SciPy on pooled data."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
import torch
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

import fedcv
from callbacks import CCAClustering, CCAEnsemble
from callbacks.cca.directions import SharedDirections
from fedclust import CCAClient, MultiViewDataModule
from fedclust.cca import ViewMap
from fedcv import FedCVError, Phase
from fedcv.cli import main
from fedcv.testing import check_callback
from tests.clust.test_tables import clinic
from tests.deploy.test_protocol import deploy
from tests.helpers import Tapped, assert_same_weights, fit

PHASES = [Phase(rounds=5, train=False)]


def model(*count, **options):
    return CCAClient(*count, **{"random_features": 64, **options})


def solve(path, module=None, callback=None, wire="bf16", **options):
    callback, data = callback or CCAClustering(steps=4, repeats=1), MultiViewDataModule(path, **options)
    run = fit(module or model(), data, callbacks=[callback], phases=PHASES, rounds=None, wire=wire, evaluate_every=5)
    run.found, run.acc, run.remarks = callback.found, run.summary["metrics"].get("acc"), run.summary["remarks"]
    return run


def save(labels=None, **views):
    np.savez("data.npz", **views, **({} if labels is None else {"y": labels}))
    return "data.npz"


def words(rng, labels, width):
    topics = rng.dirichlet(np.full(width, 0.05), labels.max() + 1)
    return np.stack([rng.multinomial(15, topics[label]) for label in labels]).astype(float)


@pytest.mark.parametrize("clients", [1, 7])
def test_components_and_directions_are_those_of_pooled_data(clients):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(300, 3)) * [3, 2, 1]
    a, b = (
        hidden @ rng.normal(size=(3, width)) + 0.3 * rng.normal(size=(300, width)) + 50 - 99 * (width > 9)
        for width in (40, 6)
    )
    run = solve(save(a=a, b=b), model(2, components=3), wire="fp32", num_clients=clients, multi_view_fraction=1)
    codes = []
    for view, values in enumerate((a, b)):
        own, values = run.model.view_map(view), torch.tensor(values).float()
        pooled = PCA(3).fit_transform(own.prepared(values).double().numpy())
        codes.append(own.principal(values).double().numpy())
        np.testing.assert_allclose(np.abs(codes[-1]), np.abs(pooled) / pooled.var(0).sum() ** 0.5, atol=2e-3)
    within = [code.T @ code / 300 + 0.5 * code.var(0)[:2].mean() * np.eye(3) for code in codes]
    between = codes[0].T @ codes[1] / 300
    joint = np.block([[0 * between, between], [between.T, 0 * between]])
    expected = scipy.linalg.eigh(joint, scipy.linalg.block_diag(*within))[1][:, :-3:-1]
    found = torch.cat(SharedDirections(run.found, "linear", 2).solve(2)).numpy()
    np.testing.assert_allclose(np.abs(found), np.abs(expected), atol=2e-3)


def test_the_scores_are_scikit_learns_ridge_on_the_clusters(blobs):
    (a, b, _), labels = blobs
    run = solve(save(labels, a=a, b=b), model(random_features=0), wire="fp32", multi_view_fraction=1)
    own, values = run.model.view_map(0), torch.tensor(a).float()
    code, members = own.principal(values).numpy(), np.eye(3)[own(values).argmax(1)]
    targets = (members - members.mean(0)) / members.mean(0) ** 0.5
    np.testing.assert_allclose(own(values), Ridge(1).fit(code, targets).predict(code), atol=1e-3)
    assert run.acc == 1


def test_the_features_approximate_the_gaussian_kernel_and_are_the_same_in_every_version():
    points = torch.randn(20, 30, generator=torch.Generator().manual_seed(0)) * torch.linspace(0, 0.3, 20)[:, None]
    own = ViewMap(30, 30, 8000, 2)
    waves = own.fourier(points)
    np.testing.assert_allclose(waves @ waves.T, rbf_kernel(points, gamma=0.75), atol=0.03)
    assert own.frequencies[0, :3].tolist() == pytest.approx([2.1605, 0.8297, 1.4339], abs=1e-4)


@pytest.mark.slow
def test_counts_of_words_stay_sparse_and_give_what_dense_ones_give():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 4
    a, b = words(rng, labels, 400), words(rng, labels, 300)
    scipy.io.savemat("sparse.mat", {"a": scipy.sparse.csc_matrix(a), "b": scipy.sparse.csc_matrix(b), "y": labels})
    options = {"wire": "fp32", "multi_view_fraction": 1, "batch_size": 16}
    dense, sparse = (solve(path, model(components=10), **options) for path in (save(labels, a=a, b=b), "sparse.mat"))
    assert all(batch.views[0].is_sparse for batch in sparse.local.worker.resident.sites[0].train)
    assert dense.acc == sparse.acc == 1 and "inverse document" in sparse.remarks["scaling"]
    assert sparse.model.predict("sparse.mat")["cluster"] == sparse.model.predict("data.npz")["cluster"]
    expected = TfidfTransformer().fit_transform(np.sqrt(a) * ((a > 0).sum(0) > 1)).toarray()
    np.testing.assert_allclose(sparse.model.view_map(0).prepared(torch.tensor(a).float()), expected, atol=1e-5)


@pytest.mark.slow
def test_the_kernel_is_chosen_where_no_line_parts_the_classes():
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    a, b = (np.stack([np.cos(t), np.sin(t)], 1) * (0.3 + 2 * labels[:, None]) for t in rng.uniform(0, 7, (2, 600)))
    run = solve(save(labels, a=a, b=b), model(random_features=256))
    assert run.acc == 1 and run.remarks["recipe"].startswith("the kernel form, because")


@pytest.mark.long
@pytest.mark.parametrize(
    "scenario",
    [
        {"client_views": [["a", "b"], ["b", "c"], ["a"], ["c"]]},
        {"num_clients": 8, "classes_per_client": 2, "dirichlet_alpha": 0.5},
        {"views": "a"},
    ],
)
def test_scenarios(npz, scenario):
    run = solve(npz, model(random_features=0), CCAEnsemble(2, 1), **scenario)
    assert run.acc > 0.98 and min(run.summary["clustering"]["stability"]) > 0.9 and "warning" not in run.remarks


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 5])
def test_auto_finds_the_count_and_the_report_shows_why(count):
    rng, labels = np.random.default_rng(0), np.arange(300) % count
    a, b = (3 * rng.normal(size=(count, 8))[labels] + rng.normal(size=(300, 8)) for _ in "ab")
    options = "--model.num_clusters auto --model.random_features 0 --trainer.callbacks.steps 2 --data.num_clients 2"
    assert main(f"fit --config multiview --data.path {save(labels, a=a, b=b)} {options}".split()) == 0
    summary = json.loads(Path("runs/1/summary.json").read_text())
    assert summary["clustering"]["count"] == count and summary["metrics"]["balance"] == pytest.approx(1, abs=0.01)
    columns = fedcv.load_model("runs/1").predict("data.npz")
    assert set(columns["cluster"]) == set(range(count)) and np.mean(columns["confidence"]) > 0.9
    if count == 5:
        page = fedcv.report.write_report("runs/1").read_text()
        assert "Evidence for the number of clusters" in page and "Set apart by" in page and "Stability" in page


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_views_that_share_nothing_draw_a_warning_even_if_each_has_clusters(blobs, seed, caplog):
    (a, b, c), _ = blobs
    rng = np.random.default_rng(seed)
    run = solve(save(a=a, b=rng.permutation(b), c=rng.normal(size=(240, 200))), model(3), CCAClustering(2, 0))
    assert "share no structure" in run.remarks["warning"] and "share no structure" in caplog.text
    run = solve(save(a=a, b=b, c=rng.permutation(c)), model(3), CCAClustering(2, 0))
    assert run.remarks["warning"].endswith("shows in c")


@pytest.mark.slow
def test_a_view_with_far_fewer_useful_columns_than_components(blobs):
    (a, b, _), labels = blobs
    run = solve(
        save(labels, a=a, b=np.hstack([b, np.zeros((len(b), 90))])), model(random_features=0), CCAClustering(1, 0)
    )
    directions = SharedDirections(run.found, "linear", 2).solve(3)[1]
    assert run.acc > 0.98 and directions[:4].any() and not directions[20:].any()


def test_many_clusters_of_a_few_samples_each():
    rng, labels = np.random.default_rng(0), np.arange(960) % 160
    a, b = (rng.normal(size=(160, 40))[labels] + 0.3 * rng.normal(size=(960, 40)) for _ in "ab")
    run = solve(save(labels, a=a, b=b), model(random_features=0), CCAEnsemble(3, 0), multi_view_fraction=1)
    assert run.acc > 0.9


@pytest.mark.slow
def test_a_class_that_no_sample_with_both_views_has_is_found():
    rng, labels = np.random.default_rng(0), np.arange(900) % 4
    a, b = (3 * np.eye(4, 8)[labels] + 0.4 * rng.normal(size=(900, 8)) for _ in "ab")
    sites = np.where(labels == 3, rng.integers(1, 3, 900), rng.integers(0, 3, 900))
    a[sites == 2], b[sites == 1] = np.nan, np.nan
    run = solve(save(labels, a=a, b=b, site=sites), model(random_features=0), CCAEnsemble(2, 1))
    assert run.acc > 0.98 and "reweighed" in run.remarks["skew"]


@pytest.mark.long
def test_check_callback(npz):
    data, phases = MultiViewDataModule(npz, num_clients=2), [Phase(rounds=4, train=False)]
    check_callback(CCAEnsemble(1, 1), model=model(random_features=0), datamodule=data, phases=phases, participation=1)


@pytest.mark.slow
def test_a_client_that_stops_answering_is_left_out_and_named(npz, monkeypatch):
    deliver = Tapped.deliver

    def lossy(self, call, messages):
        return (found for found in deliver(self, call, messages) if found[0] != 1 or call.round < 2)

    monkeypatch.setattr(Tapped, "deliver", lossy)
    run = solve(npz)
    assert run.acc > 0.98 and run.remarks["left out"].startswith("client 1 ")


@pytest.mark.slow
def test_real_sites_agree_on_categories_and_reach_the_simulations_model(blobs):
    labs, scan = clinic(blobs)
    sites = np.where(labs.ward == "d", "east", np.array(["east", "north", "west"])[np.arange(240) % 3])
    scan = scan[sites != "west"]
    for name in ("east", "north", "west", "whole"):
        Path(name).mkdir()
        own = labs[(sites == name) | (name == "whole")]
        own.to_csv(f"{name}/labs.csv")
        if name != "west":
            scan[scan.index.isin(own.index)].to_csv(f"{name}/scan.csv")
    labs.assign(site=sites)["site"].to_excel("whole/sites.xlsx")
    datas = {name: MultiViewDataModule(name) for name in ("east", "north", "west")}
    options = {"server_data": MultiViewDataModule(), "phases": PHASES, "wire": "fp32"}
    run = deploy(model, datas, lambda: {"callbacks": [CCAClustering(4, 1)]}, **options)
    simulated = solve("whole", wire="fp32")
    assert run.model.description["views"] == simulated.model.description["views"]
    assert run.summary["metrics"]["acc"] > 0.97 and run.summary["clustering"] == simulated.summary["clustering"]
    for solved in (run.model, simulated.model):  # rounding decides between starts of k-means that differ only in order
        order = solved.view_map(0).readout[0].argsort()
        for own in solved.scalers:
            own.readout, own.bias = own.readout[:, order], own.bias[order]
    assert_same_weights(run.model, simulated.model, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kmeans", "linear_cca"])
def test_the_simple_rivals(npz, method):
    assert main(f"fit --config multiview --config method/{method} --data.path {npz}".split()) == 0
    assert json.loads(Path("runs/1/summary.json").read_text())["metrics"]["acc"] > 0.95


def test_mistakes(npz, blobs):
    for attempt, cause in [
        (lambda: solve(npz, model(100)), "too few for 100 clusters"),
        (lambda: solve(save(a=blobs[0][0], b=np.ones((240, 3))), model(3)), "view b is the same in all samples"),
        (lambda: solve(npz, supervised=True), "never reads labels"),
        (lambda: model(random_features=10**6), "random_features"),
    ]:
        with pytest.raises(FedCVError, match=cause):
            attempt()


@pytest.mark.long
@pytest.mark.parametrize(("name", "least"), [("layouts/BBCSport_sparse_T", 0.85), ("BDGP", 0.93)])
def test_real_data(real, name, least):
    assert main(["fit", "--config=bdgp", f"--data.path={real(f'multiview/{name}.mat')}"]) == 0
    assert json.loads(Path("runs/1/summary.json").read_text())["metrics"]["acc"] > least
