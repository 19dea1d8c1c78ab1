"""The default recipe on real sites: views that are held apart, and the columns that set each cluster apart."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import fedcv
import fedcv.report
from callbacks import CCAEnsemble, SecureSum
from fedclust import CCAClient, MultiViewDataModule
from fedclust.data.profiles import describe_clusters
from fedcv import FedCVError, Phase, SitePolicy
from fedcv.report.page import render_page
from tests.clust.test_comparison import LABELS, column, write_sites
from tests.deploy.test_protocol import deploy

PHASES = [Phase(rounds=2, train=False)]


def model(random_features=0):
    return CCAClient(3, random_features=random_features)


def recipe():
    return {"callbacks": [CCAEnsemble(1, 0)], "phases": PHASES}


def simulate(module, data, **options):
    return fedcv.Trainer(seed=0, accelerator="cpu", enable_progress_bar=False, **recipe() | options).fit(module, data)


@pytest.mark.slow
def test_sites_with_other_columns_of_the_same_people_get_the_simulations_clusters():
    real = deploy(lambda: model(20), write_sites(), recipe, None, MultiViewDataModule(), run_dir="server", rounds=2)
    found = simulate(model(20), MultiViewDataModule("whole", vertical=True), run_dir="simulated")
    assert real.summary["metrics"] == found["metrics"] and found["metrics"]["acc"] == 1
    assert real.summary["clustering"] == found["clustering"]
    expected = column("simulated/assignments.csv", "cluster")
    for site in ("lab", "clinic", "imaging"):
        (path,) = Path(site).glob("*/assignments.csv")
        assert len(own := column(path, "cluster")) == 81 and own.items() <= expected.items()
    new = fedcv.load_model("server").predict("whole")
    assert dict(zip(new["id"], map(str, new["cluster"]), strict=True)) == expected
    for label, name in enumerate("wxy"):
        profile = real.summary["clusters"][int(expected[f"p{label}"])]
        assert profile["size"] == (label == LABELS).sum() and [c[1] for c in profile["columns"][:3]] == [name] * 3


@pytest.mark.parametrize("allow", [(), ("samples",), ("single_replies",)])
def test_no_id_or_code_leaves_without_every_operators_permission(allow):
    policy = dict.fromkeys(("lab", "clinic"), SitePolicy(allow=("single_replies", "samples")))
    policy["imaging"] = SitePolicy(allow=allow)
    with pytest.raises(FedCVError, match=r"other columns of the same samples.* --allow single_replies,samples"):
        deploy(model, write_sites(), recipe, None, MultiViewDataModule(), policy=policy)
    assert not any("sample_" in log.read_text() for log in Path().glob("*/audit.jsonl"))


def test_views_that_cannot_be_joined_are_refused():
    with pytest.raises(FedCVError, match="no ids in common"):
        deploy(model, write_sites(lambda view, row: f"{view}{row}"), recipe, None, MultiViewDataModule())
    write_sites()
    with pytest.raises(FedCVError, match="Neither noise nor a secure sum"):
        simulate(model(), MultiViewDataModule("whole", vertical=True), callbacks=[CCAEnsemble(), SecureSum()])


@pytest.mark.slow
def test_under_the_default_policy_the_servers_report_names_common_columns_and_no_rare_one(blobs):
    (a, b, _), labels = blobs
    a[0, 5], a[1:, 5] = 1000, 7
    b = np.where(b > 1.5, b, 0)
    for number, site in enumerate(sites := ("north", "south", "west")):
        Path(site).mkdir()
        scipy.io.savemat(f"{site}/data.mat", {"a": a[number::3], "b": scipy.sparse.csc_array(b[number::3])})
    datas = {site: MultiViewDataModule(f"{site}/data.mat") for site in sites}
    options = {"policy": SitePolicy(), "seeded": True, "run_dir": "server", "rounds": 2}
    found = deploy(model, datas, recipe, None, MultiViewDataModule(), **options).summary

    scipy.io.savemat("whole.mat", {"a": a, "b": b})
    whole, clusters = (
        MultiViewDataModule("whole.mat").read(),
        fedcv.load_model("server").predict("whole.mat")["cluster"],
    )
    assert pd.crosstab(labels, np.array(clusters)).max().sum() == 240
    exact = describe_clusters(whole, whole.present, np.array(clusters), 3)
    for one, other in zip(found["clusters"], exact, strict=True):
        assert 0 < abs(one["size"] - other["size"]) + abs(one["columns"][0][2] - other["columns"][0][2]) < 8
        shifts = {(view, name): shift for view, name, shift in one["columns"]}
        assert all(shifts[view, name] == pytest.approx(shift, abs=0.1) for view, name, shift in other["columns"][:2])
        assert ("a", "column 6") not in shifts
    page = fedcv.report.write_report("server").read_text()
    assert "Set apart by" in page and "b: column 1 +1.4" in page and "moves each size" in page
    assert "Solutions that were tried" in page and "their vote" in page


def test_a_warning_stands_at_the_top_of_the_page():
    page = render_page("Run", ["Labels: none.", "Warning: <chance>."], [])
    assert page.count("&lt;chance&gt;") == 1 and page.index('role="alert">Warning') < page.index("Labels")


def test_a_real_site_names_its_records_and_trains_on_none_that_are_spent():
    data = write_sites()["lab"]
    data.offer("lab")
    data.spent = {"p1", "p2"}
    (site,) = data.sites()
    assert len(data.records()) == 81 and site.samples == 79
    assert list(site.records) == [name for name in data.records() if name not in data.spent]
