"""Whatever in a table is not a measurement of a sample stays out of the features. All data is synthetic."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedclust import MultiViewDataModule
from fedclust.data.readers import read_multiview
from fedclust.data.readers.dataset import Layout
from fedclust.serving.prediction import arrange_views
from fedcv import FedCVError
from tests.clust.test_readers import folder, read

RNG = np.random.default_rng(0)
IDS = [f"P{row:03}" for row in range(30)]
TABLE = pd.DataFrame(RNG.normal(10, 2, (30, 3)).round(2), pd.Index(IDS, name="id"), ["u", "v", "w"])
CLEAN, CLASSES = TABLE.to_csv(), np.arange(30) % 3
HEAD, BODY = CLEAN.split("\n", 1)


def assert_is_the_table(data, ids=IDS, view=0):
    np.testing.assert_allclose(data.views[view].values, TABLE, rtol=1e-6)
    assert data.ids == list(ids)


FORMS = {
    "R, with no cell above the ids": TABLE.to_csv(sep="\t", index_label=False),
    "R, with spaces and quotes": TABLE.to_csv(sep=" ", index_label=False, quoting=2),
    "aligned": TABLE.rename_axis(None).to_string(),
    "comments as wide as the table": "#Patient,a,b,c\n#STRING,NUMBER,NUMBER,NUMBER\n#1,1,1,1\n" + CLEAN,
    "the header in a comment": "# made by a tool\n#" + CLEAN,
    "a comment among the rows": CLEAN.replace("P007", "# checked by Ann, Bo and Cy\nP007"),
    "units": f"{HEAD}\n,kg,cm,1/s\n{BODY}",
    "a survey": f'{HEAD}\nWho,"How\nmuch?",How far?,"Why, then?"\n"{{""a"":1}}","{{""b"":2}}",{{}},{{}}\n{BODY}',
    "groups above the names": ",Blood,Blood,Urine\n" + CLEAN,
    "two levels of names": TABLE.set_axis(pd.MultiIndex.from_product([["lab"], [*"uvw"]]), axis=1).to_csv(),
    "footnotes": CLEAN + "\nSource: the clinic\n(30 rows)\n",
    "row numbers": TABLE.reset_index().to_csv(index_label="Nr."),
    "row numbers saved twice": TABLE.reset_index().reset_index().to_csv(),
    "an id under another name": TABLE.reset_index(names="ResponseId")[["u", "ResponseId", "v", "w"]].to_csv(),
    "further ids": TABLE.assign(visit_id=CLASSES, chart=RNG.integers(10**6, 10**7, 30), n=RNG.permutation(30)).to_csv(),
    "labels under other names": TABLE.assign(label=CLASSES, outcome=CLASSES % 2, kind=7 - CLASSES).to_csv(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_in_every_form(form):
    assert_is_the_table(read(folder(a=FORMS[form])))


def test_a_delimiter_within_cells_is_not_taken_for_the_tables():
    data = read(folder(a=CLEAN.replace("P0", "P|0;")))
    assert_is_the_table(data, [name.replace("P0", "P|0;") for name in IDS])


@pytest.mark.parametrize("header", ["", "u v w"])
def test_numpy_text(header):
    folder(labels="".join(f"class {label}\n" for label in CLASSES))
    np.savetxt("views/a.csv", TABLE, header=header)
    assert_is_the_table(data := read("views"), map(str, range(30)))
    assert data.classes == ["class 0", "class 1", "class 2"]


def test_a_first_row_with_an_empty_cell_is_not_a_title():
    assert read(folder(a="s1,1,\ns2,3,4\ns3,5,6\n")).ids == ["s1", "s2", "s3"]


def test_what_only_looks_like_an_id_or_a_label_can_be_kept():
    path = folder(a=TABLE.assign(rank=RNG.permutation(30), group=CLASSES, lipid=TABLE.u).to_csv())
    assert read(path).views[0].columns == [*"uvw", "lipid"]
    assert read(path, keep_columns="Rank,group").views[0].width == 6
    assert read(path, labels="group", skip_columns="l*").label_numbers().tolist() == CLASSES.tolist()


@pytest.mark.parametrize("mark", ["n/a", "?", ".", "Unknown", "[Not Available]", "#N/A"])
def test_words_for_a_missing_value(mark):
    data = read(folder(a=f"id,u,v,ward,label\na,1,2,x,k\nb,{mark},3,{mark},{mark}\nc,4,5,y,k\n"))
    assert np.isnan(data.views[0].values[1]).tolist() == [True, False, True, True] and data.classes == ["k"]


@pytest.mark.parametrize("mark", ["-999", "-99", "-9", "-1", "99", "999", "9999", "-999.25", "65535", "refused", "-"])
def test_a_code_for_a_missing_value_is_refused_until_it_is_declared(mark):
    holes = np.arange(30) % 7 == 1
    path = folder(a=TABLE.assign(v=TABLE.v.astype(object).mask(holes, mark)).to_csv())
    with pytest.raises(FedCVError, match=f"{mark}.*--data.missing_values"):
        read(path)
    with pytest.raises(FedCVError):
        read(path, missing_values=f"u={mark}")
    for given in (mark, f"V={mark}"):
        assert np.isnan(read(path, missing_values=given).views[0].values[:, 1]).tolist() == holes.tolist()


def test_values_that_are_no_codes():
    counts = pd.DataFrame(RNG.negative_binomial(0.3, 0.05, (100, 100))).add_prefix("word")
    assert read(folder(a=counts.assign(sign=RNG.integers(-1, 2, 100)).to_csv())).views[0].width == 101
    path = folder(a=TABLE.assign(u=[999, *TABLE.u[1:]]).to_csv())
    assert read(path, keep_columns="u").views[0].values[0, 0] == 999


@pytest.mark.parametrize(
    ("cells", "code"),
    [([1, 2, 3, 4, 5, -1], "-1"), ([*range(1, 9), 998, 999], "998"), ([*range(20), -3.4e38], "-3.4e\\+38")],
)
def test_codes_beside_a_scale_beside_each_other_or_at_a_types_limit(cells, code):
    with pytest.raises(FedCVError, match=f"{code}.* in q looks like a code"):
        read(folder(a=pd.DataFrame({"q": cells * 5}).to_csv()))


def test_a_single_large_count_in_a_sparse_table_is_no_code():
    counts = np.diag([998, *range(1500, 1529)]) + np.random.default_rng(1).poisson(0.5, (30, 30)) * (1 - np.eye(30))
    assert read(folder(a=pd.DataFrame(counts, IDS).add_prefix("taxon").to_csv())).views[0].width == 30


def test_measurements_that_resemble_codes_or_ids_stay_features():
    long = np.random.default_rng(1).permutation(np.arange(150_001, 450_000, 10_007))
    table = TABLE.assign(spo2=np.arange(30) % 6 + 94, fee=[9, 19, 29, 49, 99] * 6, platelets=long, key=CLASSES)
    table = table.assign(NO=TABLE.u, price=long * 1000, cluster_size=CLASSES)
    ids = {"policy_number": long, "series": long // 100 + 700_000, "card": long * 1000 + 1, "nr": long // 1000}
    assert read(folder(a=table.assign(**ids).to_csv())).views[0].columns == list(table)
    assert read(folder(a=table.to_csv(index=False))).views[0].columns == list(table)


@pytest.mark.parametrize(("name", "cells"), [("Total (n=30)", [1, 2, 3]), ("Gesamt", TABLE.sum()), ("Rows", [30])])
def test_totals_are_refused_until_they_are_skipped(name, cells):
    path = folder(a=CLEAN + ",".join(map(str, [name, *cells])) + "\n", b=CLEAN)
    with pytest.raises(FedCVError, match=r"totals.*--data.skip_rows 'a:32'"):
        read(path)
    for given in ("a:32", "32-40", name):
        assert_is_the_table(read(path, skip_rows=given))
    assert read(path, skip_rows="a:32,b:2").present[0].tolist() == [True, False]


@pytest.mark.parametrize("respell", [str.lower, lambda n: f"P{int(n[1:])}", lambda n: f" P {n[1:]}", "{}.0".format])
def test_ids_that_were_respelled_in_one_table(respell):
    data = read(folder(a=CLEAN, b=TABLE.rename(index=respell)[::-1].to_csv()))
    assert_is_the_table(data, view=1)
    assert "30 ids are joined" in data.notices[0]


def test_ids_that_differ_little_within_a_table_stay_apart():
    assert read(folder(a="id,p\n1,5\n01,6\n", b="id,q\n01,7\n")).present[:, 1].tolist() == [False, True]
    with pytest.raises(FedCVError, match="Spell the ids alike"):
        read(folder(b="id,q\n001,7\n"))


def test_a_key_with_an_unusual_name_anywhere_in_the_tables():
    moved = TABLE.reset_index(names="who")
    assert_is_the_table(read(folder(a=moved.to_csv(index=False), b=moved[[*"uvw", "who"]][::-1].to_csv())), view=1)


def test_columns_that_annotate_the_features():
    genes = TABLE.T.rename_axis("symbol")
    path = folder(a=genes.assign(Entrez_Gene_Id=[7, 80, 9], about=["x y", "z", "z"], Length=[3, 2, 1]).to_csv())
    with pytest.raises(FedCVError, match="skip_columns 'Length'"):
        read(path, samples_in="columns")
    assert_is_the_table(read(path, samples_in="columns", skip_columns="length"))
    assert_is_the_table(read(folder(a=genes.to_csv(sep="\t", index_label=False)), samples_in="columns"))


def test_stray_quotes_never_swallow_rows():
    with pytest.raises(FedCVError, match="line 2: a quote"):
        read(folder(a='id,p,note\na,1,"x\nb,2,y\nc,3,"z\nd,4,x\n'))


def as_new(description, **files):
    """The views that a model with this description gets from these tables."""
    Path("new").mkdir()
    for name, text in files.items():
        Path("new", f"{name}.csv").write_text(text)
    data = read_multiview(Path("new"), replace(Layout(), trained=description))
    return data, arrange_views(data, description["views"], {}, Path("new"))


def described(path, **options):
    (module := MultiViewDataModule(path, **options)).setup("fit")
    return module.describe()


def test_the_model_remembers_how_its_tables_were_read():
    table = TABLE.reset_index(drop=True).assign(seen="25/03/1970", who=RNG.permutation(30), kind=CLASSES)
    table.insert(0, "ward", np.where(np.arange(30) % 2, "1", ["x", "y", "z"] * 10)[RNG.permutation(30)])
    table["ward"] = table.ward.mask(table.index < 9, "x")
    path = folder(a=table.to_csv(sep=";", decimal=",", index=False))
    trained = described(path, id_column="who", labels="kind")
    data, (view,) = as_new(trained, a="ward;u;v;w;seen;who;kind;note\n1;1,234;2;3;02/01/1970;77;2;5\n")
    found = dict(zip(view.columns, view.values[0].tolist(), strict=True))
    assert (data.ids, data.labels, found["ward=1"], found["seen"]) == (["77"], ["2"], 1, 1)
    assert found["u"] == pytest.approx(1.234)


def test_views_are_matched_by_name_and_then_by_columns():
    other = TABLE.add_prefix("x")
    trained = described(folder(clinic=CLEAN, lab=CLEAN, scan=other.to_csv()), multi_view_fraction=1)
    _, views = as_new(trained, april=(other + 2).iloc[:, ::-1].to_csv(), b=(TABLE + 1).to_csv(), clinic=CLEAN)
    np.testing.assert_allclose([view.values for view in views], [TABLE, TABLE + 1, TABLE + 2], rtol=1e-6)
    Path("new/clinic.csv").rename("new/c.csv")
    with pytest.raises(FedCVError, match="--views"):
        arrange_views(read("new"), trained["views"], {}, Path("new"))
