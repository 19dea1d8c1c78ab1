"""Tables as analysts have them. All data is synthetic."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedcv
from fedclust.data.disclosure import pool_categories
from fedcv import FedCVError
from fedcv.cli import main
from tests.clust.test_readers import folder, read

NAN = float("nan")
FRAME = pd.DataFrame(
    {
        "patient_id": ["007", "b", "c", "d"],
        "weight": [1.5, NAN, 3, 4],
        "smoker": [True, False, True, False],
        "ward": ["North", "south", None, "north."],
        "seen": pd.to_datetime(["1970-01-02", "1970-01-13", "1970-02-01", None]),
    }
)
VALUES = [[1.5, 1, 1, 0, 1], [NAN, 0, 0, 1, 12], [3, 1, NAN, NAN, 31], [4, 0, 1, 0, NAN]]


@pytest.mark.parametrize(
    "save",
    [
        lambda: FRAME.to_csv("views/a.csv", index=False),
        lambda: FRAME.to_csv("views/a.csv", sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-16"),
        lambda: FRAME.to_csv("views/a.tsv", sep="\t", index=False, date_format="%m/%d/%Y", na_rep="NA"),
        lambda: FRAME.to_csv("views/a.csv", index=False, date_format="%d/%m/%Y"),
        lambda: FRAME.to_csv("views/a.csv", index=False, date_format="%d %b %Y"),
        lambda: FRAME.to_excel("views/a.xlsx", index=False),
        lambda: FRAME.to_excel("views/a.xlsx", startrow=2),
        lambda: FRAME.to_parquet("views/a.parquet"),
        lambda: (
            FRAME.astype({"ward": "category", "weight": "Float64"}).set_index("patient_id").to_parquet("views/a.pq")
        ),
    ],
)
def test_categories_dates_and_empty_cells_in_every_format(save):
    Path("views").mkdir()
    save()
    data = read("views")
    (view,) = data.views
    assert data.ids == ["007", "b", "c", "d"]
    assert view.columns == ["weight", "smoker", "ward=north", "ward=south", "seen"]
    np.testing.assert_array_equal(view.values, VALUES)
    said = " ".join(data.notices)
    assert "seen holds dates" in said and "weight (1), ward (1), seen (1)" in said


def test_every_table_is_a_view_or_is_named():
    folder(a="id,p\n1,1\n2,2\n")
    with pd.ExcelWriter("views/book.xlsx") as book:
        pd.DataFrame({"id": [2, 1], "q": [20, 10]}).to_excel(book, sheet_name="labs", index=False)
        pd.DataFrame({"id": [1, 2], "label": ["x", "y"]}).to_excel(book, sheet_name="labels", index=False)
        pd.DataFrame().to_excel(book, sheet_name="Sheet3")
    np.save("views/scan.npy", np.ones((2, 2)))
    data = read("views")
    assert {view.name: view.values.tolist() for view in data.views} == {"a": [[1], [2]], "labs": [[10], [20]]}
    assert data.labels == ["x", "y"] and "scan.npy" in data.notices[0]
    for name, cause in (("old.xls", "Save it as .xlsx"), ("cut.xlsx", "damaged"), ("cut.parquet", "damaged")):
        Path("views", name).write_text("PK")
        with pytest.raises(FedCVError, match=cause):
            read("views")
        Path("views", name).unlink()


def test_free_text_is_left_out_with_a_notice_and_a_first_column_may_be_a_category():
    rows = "".join(f"{'FM'[n % 2]},note {n},{n},7\n" for n in range(12))
    data = read(folder(a="sex,remark,age,batch\n" + rows), skip_columns="Batch")
    assert data.views[0].columns == ["sex=F", "sex=M", "age"] and data.ids[:2] == ["0", "1"]
    said = " ".join(pool_categories(data, 5).notices)
    assert "remark is left out" in said and "batch is left out" in said
    with pytest.raises(FedCVError, match="no view has batsh"):
        read("views", skip_columns="batsh")


@pytest.mark.parametrize(
    ("text", "samples", "width", "classes"),
    [
        ("0,1,2,0\n.5,1,2,0\n.5,1,3,0\n.5,1,4,1\n.5,1,5,1\n", 4, 3, 2),
        ("0,1,2,0\n5,1,2,0\n5,1,3,0\n5,1,4,1\n5,1,5,1\n", 5, 4, 0),
        ("1,2,3\n.5,1,2\n.5,1,3\n", 2, 3, 0),
        ("1,2,3\n5,1,2\n5,1,3\n", 3, 3, 0),
    ],
)
def test_a_header_of_numbers(text, samples, width, classes):
    data = read(folder(a=text))
    assert (len(data), data.views[0].width, len(data.classes)) == (samples, width, classes)


def test_a_file_of_labels_with_a_header_of_its_own():
    assert read(folder(a="p,q\n1,2\n3,4\n5,6\n", labels="strain\nred\nblue\nred\n")).labels == ["red", "blue", "red"]


def test_samples_in_columns():
    path = folder(a=",x,y,z\ng1,1,2,3\ng2,4,5,6\n", b=",z,x,y\nh1,9,7,8\n", labels="id,label\nx,u\ny,v\nz,u\n")
    data = read(path, samples_in="columns")
    assert [view.values.tolist() for view in data.views] == [[[1, 4], [2, 5], [3, 6]], [[7], [8], [9]]]
    assert (data.ids, data.labels, data.views[0].columns) == (list("xyz"), list("uvu"), ["g1", "g2"])
    with pytest.raises(FedCVError, match="samples_in to columns"):
        read(path)


def clinic(blobs):
    """Two views in which the class shows, with a huge column of noise in each, a category and empty cells."""
    (first, second, _), labels = blobs
    rng, ids = np.random.default_rng(0), pd.Index([f"p{row}" for row in range(240)], name="id")
    labs, scan = (pd.DataFrame(view, ids).add_prefix(name) for view, name in ((first, "lab"), (second, "scan")))
    labs["ward"], labs["lab1"] = (
        np.array(["a", "b", "c", "d"])[labels + (rng.random(240) < 0.1)],
        labs.lab1.mask(rng.random(240) < 0.1),
    )
    labs["visit"], scan["visit"] = rng.integers(20200101, 20241231, (2, 240))
    return labs, scan.assign(label=labels)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cca", "h2_fast --trainer.rounds 40 --data.skip_columns visit"])
def test_from_fit_to_predict(blobs, method, capsys):
    labs, scan = clinic(blobs)
    Path("ours").mkdir()
    labs.to_excel("ours/labs.xlsx")
    scan.to_parquet("ours/scan.parquet")
    assert main(f"fit --config multiview --data.path ours --config method/{method}".split()) == 0
    summary, details = (json.loads(Path(f"runs/1/{name}.json").read_text()) for name in ("summary", "details"))
    assert summary["metrics"]["acc"] > 0.97 and "ward holds categories" in summary["remarks"]["data"]
    assert "ward holds categories" in capsys.readouterr().err
    named = sorted(
        sorted(c for _, c, shift in found["columns"] if shift > 1 and c[-1].isdigit()) for found in details["clusters"]
    )
    assert named == [[f"lab{n}", f"scan{n}"] for n in range(3)]

    model = fedcv.load_model("runs/1")
    if method != "cca":
        assert model.scalers[0].mean[1].item() == pytest.approx(labs.lab1[_held("labs")].mean(), abs=1e-5)
    whole = model.predict("ours/labs.xlsx")["cluster"]
    labs[labs.ward == "a"].iloc[:3, ::-1].assign(ward=["a", "new", None]).to_csv("labs.csv")
    assert model.predict("labs.csv")["cluster"] == np.array(whole)[labs.ward == "a"][:3].tolist()
    assert "does not know ward=new" in capsys.readouterr().err
    labs.assign(lab0="high").to_csv("labs.csv")
    with pytest.raises(FedCVError, match="column lab0: 'high' is not a number"):
        model.predict("labs.csv")


def _held(view):
    return pd.read_csv("runs/1/assignments.csv").views.str.contains(view).to_numpy()
