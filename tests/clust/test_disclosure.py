"""What few samples have stays out of the model, and at its site. All data is synthetic."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedclust import MultiViewDataModule
from fedclust.data.disclosure import without_rare_values
from fedclust.data.readers.categories import HASHED, OTHER, common_categories, one_hot, places_of
from fedclust.data.readers.dataset import MultiView, View
from fedclust.serving.prediction import arrange_views
from fedcv.data.policy import SitePolicy
from tests.clust.test_readers import read

COMMON = ["cyst"] * 20 + ["polyp"] * 19


def clinic(name, diagnoses, private=False, policy=None, columns=None, **options):
    rng, ids = np.random.default_rng(0), pd.Index([f"{name}{row}" for row in range(len(diagnoses))], name="id")
    labs, history = (pd.DataFrame(rng.normal(size=(len(ids), 2)), ids, [*pair]) for pair in ("ab", "cd"))
    Path(name).mkdir()
    labs.to_csv(f"{name}/labs.csv")
    history.assign(diagnosis=diagnoses, **columns or {}).to_csv(f"{name}/history.csv")
    module = MultiViewDataModule(name, multi_view_fraction=1, **options)
    module.private, module.policy = private, policy or SitePolicy()
    return module


def singled_out(module):
    """The samples whose record is a combination of the rows of XᵀX for the history: those with a leverage of 1."""
    place = [view.name for view in module.data.views].index("history")
    values = np.concatenate([site.train.samples.views[place] for site in module.sites()]).astype(float)
    means = np.ma.masked_invalid(values).mean(0).filled(0)
    values = np.c_[np.where(np.isnan(values), means, values), np.ones(len(values))]
    return int((np.diag(values @ np.linalg.pinv(values, 1e-6)) > 0.99).sum())


def kinds(description):
    return next(view for view in description["views"] if view["name"] == "history").get("kinds", {})


@pytest.mark.parametrize("lifted", [False, True])
def test_no_column_of_a_simulation_is_one_samples_own(lifted, capsys):
    columns = {"flag": [1] + [0] * 39, "dose": [np.nan, 7.5] + [np.nan] * 38, "label": ["kuru"] + ["a", "b", "c"] * 13}
    policy = SitePolicy(allow=("samples",) * lifted)
    (module := clinic("ours", [*COMMON, "huntington"], policy=policy, columns=columns)).setup("fit")
    written = json.dumps([module.describe(), module.remarks()]) + capsys.readouterr().err
    assert singled_out(module) == 2 * lifted
    assert ("huntington" in written, "kuru" in written) == (lifted, lifted)
    assert np.isnan(module.data.views[0].values[1, -1]) != lifted


@pytest.mark.parametrize(("rare", "minimum", "found"), [(4, 5, []), (5, 5, [OTHER]), (5, 6, [])])
def test_rare_categories_are_pooled_once_they_are_enough(rare, minimum, found):
    (module := clinic("ours", COMMON + [f"rare {n}" for n in "abcde"[:rare]], policy=SitePolicy(minimum))).setup("fit")
    assert set(kinds(module.describe())["diagnosis"]) == {"cyst", "polyp", *found}


def test_sites_announce_only_what_is_common_at_each():
    held = {"north": COMMON + ["gout"] * 4, "south": COMMON + ["gout"] * 4, "west": ["cyst", *"abcdefgh"]}
    sites = {name: clinic(name, found, columns={"label": found[::-1]}) for name, found in held.items()}
    offers = {name: site.offer(name) for name, site in sites.items()}
    terms = MultiViewDataModule().agree(offers)
    assert kinds(terms["description"]) == {"diagnosis": ["cyst", "polyp"]}
    assert terms["description"]["classes"] == ["cyst", "polyp"]
    for site in sites.values():
        site.adopt(terms)
        assert not singled_out(site) and "data" not in site.remarks()
    assert "gout" not in json.dumps(offers)


def test_a_private_runs_columns_do_not_depend_on_its_values():
    one, other = clinic("one", [*COMMON, "huntington"], True), clinic("other", ["gout"] * 39 + [None], True)
    assert one.offer("site") == other.offer("site")
    assert kinds(one.describe()) == {"diagnosis": HASHED}
    listed = clinic("listed", [*COMMON, "huntington"], True, categories={"Diagnosis": ["Cyst", "gout"]})
    assert kinds(listed.offer("site")["description"]) == {"diagnosis": ["cyst", "gout"]}
    assert listed.data.views[0].values[:, 2:].sum(0).tolist() == [20, 0]


def test_new_samples_get_the_columns_that_the_model_has():
    clinic("new", ["cyst", "huntington"])
    for categories, expected in ((["cyst", "huntington"], [0, 1]), ([OTHER, "cyst"], [1, 0]), (["cyst", "x"], [0, 0])):
        columns = ["c", "d", *(f"diagnosis={name}" for name in categories)]
        trained = {"name": "history", "width": 4, "columns": columns, "kinds": {"diagnosis": categories}}
        (view,) = arrange_views(read("new", views="history"), [trained], {}, Path("new"))
        assert view.values[1, 2:].tolist() == expected


def test_a_run_that_kept_rare_categories_is_resumed_with_them():
    (before := clinic("ours", [*COMMON, "huntington"], policy=SitePolicy(allow=("samples",)))).setup("fit")
    stored = {key: value for key, value in before.describe().items() if key != "reading"}
    (module := MultiViewDataModule("ours", multi_view_fraction=1)).resume(stored)
    module.setup("fit")
    assert module.describe() == stored and singled_out(module) == 1
    (pooled := MultiViewDataModule("ours", multi_view_fraction=1)).setup("fit")
    (module := MultiViewDataModule("ours", multi_view_fraction=1)).resume(pooled.describe())
    module.setup("fit")
    assert not singled_out(module)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["", *"aaaabbcde"]), st.booleans()), min_size=10, max_size=60))
def test_among_samples_with_the_same_views_every_category_has_none_or_enough(rows):
    texts, linked = np.array([text for text, _ in rows], object), np.array([both for _, both in rows])
    names, everyone = common_categories(texts, 5), np.ones(len(rows), bool)
    values = one_hot(places_of(texts, names), len(names))
    view = View("a", values, everyone, [f"t={name}" for name in names], {"t": names}, {"t": texts})
    data = MultiView([view, View("b", np.zeros((len(rows), 1)), linked)], [""] * len(rows), reading={})
    found = without_rare_values(data, data.present, 5).views[0].values
    for group in (found[linked], found[~linked]):
        filled = group[~np.isnan(group).any(1)]
        assert all(count == 0 or count >= 5 for count in filled.sum(0))
        assert not names or (filled.sum(1) == 1).all()
