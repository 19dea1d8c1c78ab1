"""The scikit-learn estimator."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import estimator_checks_generator

from fedclust import MultiViewClustering
from tests.cli.test_command import run
from tests.test_docs import blocks


def estimator(count=3):
    return MultiViewClustering(count, random_features=0)


@pytest.mark.slow
def test_it_finds_the_commands_clusters_in_silence(blobs, capfd, caplog):
    (a, b, _), labels = blobs
    a[:40], b[40:90], sites = np.nan, np.nan, np.arange(240) % 2
    fitted = clone(estimator()).fit([a, b], sites=sites)
    assert capfd.readouterr() == ("", "") and not caplog.records and not any(Path().iterdir())
    assert adjusted_rand_score(labels, fitted.labels_) == 1 and np.isnan(a[:40]).all()

    np.savez("same.npz", a=a, b=b, site=sites)
    options = "--model.num_clusters 3 --model.random_features 0 --report false --trainer.run_dir run"
    assert run(f"fit --config multiview --data.path same.npz --trainer.accelerator cpu {options}") == 0
    assert pd.read_csv("run/assignments.csv").cluster.tolist() == fitted.labels_.tolist()

    stored = pickle.loads(pickle.dumps(fitted))
    assert (stored.transform([a, b]).argmax(1) == fitted.labels_).all()
    assert (stored.predict([None, b[:40]]) == fitted.labels_[:40]).all()
    assert (stored.predict([a[:40], b[:40]]) == fitted.labels_[:40]).all()


@pytest.mark.slow
def test_frames_with_categories_dates_and_gaps_beside_a_sparse_view(blobs):
    (a, b, _), labels = blobs
    frame = pd.DataFrame(a, [f"p{row}" for row in range(240)], list("uvwxyz")).assign(
        kind=np.array(["cyst", "polyp", "scar"])[labels],
        ward=pd.Categorical(np.arange(240) % 2),
        seen=pd.date_range("2024-01-01", periods=240),
        note=[f"text {row}" for row in range(240)],
    )
    frame.iloc[:20], frame.iloc[30, 0], b[-20:] = None, None, np.nan
    sparse = scipy.sparse.csr_matrix(b.astype("float32"))
    with pytest.warns(UserWarning, match="note is left out"):
        fitted = estimator().fit([frame, sparse])
    assert adjusted_rand_score(labels, fitted.labels_) == 1 and np.isnan(sparse.data).sum() == 80
    assert {"ward=0", "kind=scar", "seen"} <= set(fitted.model_.description["views"][0]["columns"])
    assert fitted.profiles_[fitted.labels_[labels == 1][0]]["columns"][0][:2] == ("X[0]", "kind=polyp")
    assert fitted.predict([frame.iloc[[50], ::-1].assign(more=1), None]) == fitted.labels_[50]
    with pytest.raises(ValueError, match="lacks the column u"):
        fitted.predict([frame.drop(columns="u"), sparse])
    with pytest.raises(ValueError, match=r"X\[1\] has 2 features"):
        fitted.predict([frame, b[:, :2]])


@pytest.mark.slow
def test_it_warns_of_views_that_share_nothing():
    with pytest.warns(UserWarning, match="arbitrary|chance"):
        estimator().fit(list(np.random.default_rng(0).normal(size=(2, 200, 5))))


ONES, HALF = np.arange(40.0).reshape(20, 2), (np.arange(20) < 10)[:, None]


@pytest.mark.parametrize(
    ("views", "sites", "message"),
    [
        ([ONES, ONES[:5]], None, "a row for each sample"),
        ([pd.DataFrame(ONES), pd.DataFrame(ONES)[::-1]], None, "indexes differ"),
        ([pd.DataFrame(ONES, columns=["patient_id", "age"])], None, "looks like an id"),
        ([pd.DataFrame({"weight": [*range(19), "heavy"]})], None, "weight cannot be read"),
        ([np.where(HALF, ONES, np.nan)], None, "Row 10, .* is NaN in every view"),
        ([np.where(HALF, ONES, np.nan), np.where(HALF, np.nan, ONES)], None, r"links the views .*matched\.$"),
        ([np.where(HALF, ONES, np.inf)], None, "infinite"),
        ([ONES[:6]], None, "^n_clusters: 6 samples"),
        ([ONES], ["north"], "one name for each"),
        ([ONES], ["north"] * 19 + [None], "no name for row 19"),
    ],
)
def test_mistakes(views, sites, message):
    with pytest.raises(ValueError, match=message):
        estimator().fit(views, sites=sites)


@pytest.mark.slow
def test_scikit_learns_checks():
    """They give one matrix, which is one view. With one cluster they check all but the recipe, in little time."""
    for instance, check in estimator_checks_generator(estimator(1)):
        if not check.keywords.keys() & {"readonly_memmap", "array_namespace"}:  # repeats, and one that only skips
            with warnings.catch_warnings(action="ignore"):
                check(instance)


@pytest.mark.slow
def test_the_guide_opens_with_it():
    (code,), scope = blocks("docs/clustering.md", "python"), {}
    exec(code.replace("n_clusters=3", "n_clusters=3, random_features=50"), scope)
    assert adjusted_rand_score(np.arange(150) // 50, scope["model"].labels_) > 0.5
