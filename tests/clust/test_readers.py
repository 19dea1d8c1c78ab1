import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from fedclust.data.batches import select
from fedclust.data.readers import read_multiview
from fedclust.data.readers.dataset import Layout
from fedcv import FedCVError

A, B = np.arange(24.0).reshape(8, 3) / 4, np.arange(16.0).reshape(8, 2) - 5
Y = np.array([1, 2, 1, 2, 3, 3, 1, 2])


def read(path, **options):
    return read_multiview(Path(path), Layout.of(**options))


def cell(*items):
    made = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        made[0, index] = item
    return made


def mat(**variables):
    scipy.io.savemat("data.mat", variables)
    return "data.mat"


def assert_is_the_sample(data, labelled=True):
    assert [scipy.sparse.csr_array(view.values).toarray().tolist() for view in data.views] == [A.tolist(), B.tolist()]
    assert data.label_numbers().tolist() == ((Y - 1).tolist() if labelled else [-1] * 8)


@pytest.mark.parametrize(
    "variables",
    [
        {"X1": A, "X2": B, "Y": Y},
        {"X2": B.T, "X1": A.T, "gt": Y[:, None]},
        {"x2": A, "x10": B.T, "gnd": Y.astype(float)},
        {"data": cell(A.T, B.T), "truelabel": cell(Y, Y)},
        {"fea": cell(scipy.sparse.csc_matrix(A), scipy.sparse.csc_matrix(B)).T, "labels": np.eye(3)[Y - 1]},
        {"X": cell(A, B), "first": A, "second": B, "Y": Y, "names": cell("one", "two"), "title": "text"},
        {"set": {"X": cell(A, B), "y": Y}},
        {"X": cell(cell(A, B)), "Y": cell(*(f"class {y}" for y in Y))},
        {"a": A[:, :, None], "b": B, "kind_of_thing": Y, "per_class": np.ones((3, 3))},
        {"X": cell(A, B), "Y": Y, "classes": cell("a", "b", "c"), "id": np.arange(8) + 10},
    ],
)
def test_published_layouts(variables):
    if "per_class" in variables:  # without labels of a usual name, a stray matrix has to be ruled out by hand
        with pytest.raises(FedCVError, match="option views"):
            read(mat(**variables))
        assert_is_the_sample(read("data.mat", views="a,b"))
    else:
        assert_is_the_sample(read(mat(**variables)))


def test_matlab_73_with_a_sparse_view():
    with h5py.File("data.mat", "w", userblock_size=512) as file:
        sparse, group = scipy.sparse.csc_matrix(B), file.create_group("#refs#/b")
        group.attrs["MATLAB_sparse"] = 8
        group.update({"data": sparse.data, "ir": sparse.indices, "jc": sparse.indptr})
        file["#refs#/a"], file["Y"] = A.T, Y[None].astype(float)
        file.create_dataset("X", data=[[file["#refs#/a"].ref], [group.ref]], dtype=h5py.ref_dtype)
    assert_is_the_sample(read("data.mat"))


@pytest.mark.parametrize("kind", ["categorical", "string"])
@pytest.mark.parametrize("version", [7, 7.3])
def test_matlab_objects_are_refused_as_such(kind, version):
    def element(code, content):
        return struct.pack("<II", code, len(content)) + content + bytes(-len(content) % 8)

    if version == 7.3:
        with h5py.File("data.mat", "w", userblock_size=512) as file:
            file.update({"X1": A.T, "X2": B.T, "Y": np.uint32([[0xDD000000, 2, 1, 1, 1, 1]])})
            file["Y"].attrs.update({"MATLAB_class": np.bytes_(kind), "MATLAB_object_decode": 3})
    else:
        handle = Path(mat(h=np.uint32([0xDD000000, 2, 1, 1, 1, 1]))).read_bytes()[128:]
        names = b"".join(element(1, name.encode()) for name in ("Y", "MCOS", kind))
        with Path(mat(X1=A, X2=B)).open("ab") as file:
            file.write(element(14, element(6, struct.pack("<II", 17, 0)) + names + handle))
    with pytest.raises(FedCVError, match=f"Y is a MATLAB {kind}.*cellstr"):
        read("data.mat")
    assert_is_the_sample(read("data.mat", labels="none"), labelled=False)


def test_absent_views_by_mask_or_by_nan():
    has = np.ones((8, 2), int)
    has[0, 0] = has[3, 1] = 0
    np.savez("data.npz", a=np.where(has[:, :1], A, np.nan), b=np.where(has[:, 1:], B, np.nan))
    for data in (read(mat(V1=A, V2=B, ind=has, label=Y)), read("data.npz")):
        assert data.present.tolist() == has.astype(bool).tolist()
        assert data.views[0].values[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("variables", "cause", "options"),
    [
        ({"X": cell(A, B), "Z": cell(B, A), "Y": Y}, "X, Z could each hold the views", {"views": "X"}),
        ({"X": cell(A, B), "Y": Y, "gt": Y[::-1]}, "Y, gt could each be the labels", {"labels": "Y"}),
        ({"X1": A, "X2": B, "X3": B[:5], "Y": Y}, "X3 is 5 x 2", {"views": ["X1", "X2"]}),
        ({"X": cell(A, B, A[:7]), "Y": Y}, "the 8 samples", {"views": "X{1},X{2}"}),
    ],
)
def test_an_ambiguous_file_names_the_cause_and_an_option_settles_it(variables, cause, options):
    with pytest.raises(FedCVError, match=cause):
        read(mat(**variables))
    assert_is_the_sample(read("data.mat", **options))


def test_orientation_without_labels():
    assert_is_the_sample(read(mat(X1=A.T, X2=B.T)), labelled=False)
    assert len(read(mat(X1=A, X2=A))) == 8
    with pytest.raises(FedCVError, match="samples_in"):
        read(mat(X1=A.T, X2=A.T))
    assert len(read("data.mat", samples_in="columns")) == 8
    assert_is_the_sample(read(mat(X1=A, X2=B, Y=Y), labels="none"), labelled=False)


def test_bad_containers(monkeypatch):
    np.savez("objects.npz", X=cell(A, B))
    Path("cut.mat").write_bytes(Path(mat(X1=A, X2=B)).read_bytes()[:200])
    Path("text.npz").write_text("hello")
    np.savez("hole.npz", a=np.where(A == 1, np.nan, A))
    np.savez("huge.npz", a=np.where(A == 1, 1e300, A))
    causes = {"objects.npz": "could run code", "cut.mat": "damaged", "text.npz": "damaged", "none.mat": "no file"}
    for name, cause in (causes | dict.fromkeys(("hole.npz", "huge.npz"), "feature 2 of sample 1")).items():
        with pytest.raises(FedCVError, match=cause):
            read(name)
    with pytest.raises(FedCVError, match="Did you mean X1"):
        read("data.mat", views="XX1")
    wide = read(mat(X=scipy.sparse.csc_matrix(([1.0], ([5], [7])), (100_000, 50_000))))
    assert select(wide, np.arange(9), wide.present[:9], sparse=True).views[0].indices().tolist() == [[5], [7]]
    with pytest.raises(FedCVError, match="limit is 2,000,000,000"):
        select(wide, np.arange(9), wide.present[:9])


def folder(encoding="utf-8", **files):
    Path("views").mkdir(exist_ok=True)
    for name, text in files.items():
        Path("views", f"{name}.csv").write_bytes(text.encode(encoding))
    return "views"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,p,q\n01,1.5,2\nNA,-3,4e1\n", "utf-8"),
        ("ID ; p ; q\r\n\r\n01 ; 1,5 ; 2\r\nNA ; -3 ; 40\r\n;;\r\n", "utf-8-sig"),
        ("Café export\t\t\n\nSample ID\tp\tq\n01\t1.5\t2\nNA\t-3\t40\n", "utf-16"),
        ("Café, 2024\np,q,id\n1.5,2,01\n-3,40,NA\n", "cp1252"),
        (',p,q\n01,"1,5",2\nNA,-3,40\n', "utf-8"),
        (",id,p,q,\n0,01,1.5,2,\n1,NA,-3,40,\n", "utf-8"),
        ("id,400,410\n01,1.5,2\nNA,-3,40\n", "utf-8"),
    ],
)
def test_csv_as_people_save_it(text, encoding):
    data = read(folder(encoding, a=text))
    assert (data.ids, data.views[0].values.tolist()) == (["01", "NA"], [[1.5, 2], [-3, 40]])


def test_csvs_are_joined_on_ids_and_labels_are_never_features():
    data = read(
        folder(a="id,p,label\ns1,1,cat\ns2,2,dog\n", b="s3,30,31\ns1,10,11\n", labels="id,label\ns3,cat\ns9,x\n")
    )
    assert (data.ids, data.labels) == (["s1", "s2", "s3"], ["cat", "dog", "cat"])
    assert data.present.tolist() == [[True, True], [True, False], [False, True]]
    assert [view.values.tolist() for view in data.views] == [[[1], [2], [0]], [[10, 11], [0, 0], [30, 31]]]
    assert read("views", labels="none").views[0].width == 1


def test_a_numbered_first_column_that_all_views_share_is_the_id():
    data = read(folder(a="patient,p\n7,1\n9,2\n", b="Patient,q\n9,20\n7,10\n"))
    assert (data.ids, [view.values.tolist() for view in data.views]) == (["7", "9"], [[[1], [2]], [[10], [20]]])


def test_csvs_without_ids_are_matched_by_position():
    data = read(folder(a="1,2\n3,4\n", b="0,1,2\n5,6,7\n8,9,10\n", labels="cat\ndog\n"))
    assert [view.values.tolist() for view in data.views] == [[[1, 2], [3, 4]], [[5, 6, 7], [8, 9, 10]]]
    assert data.labels == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a": "1,2\n3,4\n", "b": "1,2\n"}, "matched by position"),
        ({"a": "1,2\n,\n3,4\n5,6\n", "b": "1,2\n3,4\n,\n5,6\n"}, "empty rows in different places"),
        ({"a": "1,#REF!,3\n4,5,6\n"}, "line 1, column 2"),
        ({"a": "id,p\nx,inf\ny,1\n"}, "feature 1 of sample x"),
        ({"a": "id,p\nx,1\nTotal,1\n"}, "row of totals"),
        ({"a": "id,p\nx,1\nx,2\n"}, "id x is on more than one row"),
        ({"a": "id,p\nx,1\n,2\n"}, "line 3: the id is empty"),
        ({"a": "id,p,q\nx,1,2\ny,3,tall\n"}, "line 3, column q: 'tall' is not a number"),
        ({"a": "id,p\nx,01/02/2024\ny,03/04/2024\n"}, "the day or the month"),
        ({"a": "id,p\nx,2024-02-30\ny,2024-02-03\n"}, "line 2, column p: '2024-02-30' is not a date"),
        ({"a": "id,p\nx,2024-02-01\ny,2024-02-03\nz,soon\n"}, "line 4, column p: 'soon' is not a date"),
        ({"a": "id,p\n" + "".join(f"s{n},{n} kg\n" for n in range(12))}, "'0 kg' is not a number"),
        ({"a": 'id,p\nx,"1\ny,2\n'}, "never closed"),
        ({"a": "id;p\nx;1,234\ny;5\n"}, "could be 1234 or 1.234"),
        ({"a": "id;p\nx;1,5\ny;1.234\n"}, "decimal point on line 3"),
        ({"a": "id,p\nx,1\ny,1\nz,1,2\n"}, "3 cells under 2 columns"),
        ({"a": "id,p,label\nx,1,cat\n", "b": "id,p,label\nx,1,dog\n"}, "label dog, but cat"),
        ({"a": ""}, "empty"),
    ],
)
def test_bad_csvs(files, cause):
    with pytest.raises(FedCVError, match=cause):
        read(folder(**files))


@pytest.mark.parametrize(
    ("name", "samples", "widths", "classes"),
    [
        ("MNIST_USPS", 5000, [784, 784], 10),
        ("BDGP", 2500, [1750, 79], 5),
        ("Fashion_rebuilt", 10000, [784] * 3, 10),
        ("Handwritten", 2000, [216, 76, 64, 6, 240, 47], 10),
        ("layouts/UCI_X1toX3_T", 2000, [240, 76, 6], 10),
        ("layouts/BBCSport_sparse_T", 544, [3183, 3203], 5),
        ("layouts/MSRC_v1_fea", 210, [24, 576, 512, 256, 254], 7),
        ("layouts/3sources_sparse_extra", 169, [3560, 3631, 3068], 6),
        ("layouts/Wiki_meta", 2866, [128, 10], 10),
        ("layouts/HW_2Views_v73", 2000, [784, 256], 10),
        ("layouts/3Sources_incomplete", 416, [3560, 3631, 3068], 6),
        ("layouts/Cora_named_views", 2708, [2708, 1433, 2706, 2706], 7),
    ],
)
def test_real_files(real, name, samples, widths, classes):
    data = read(real(f"multiview/{name}.mat"))
    assert (len(data), [view.width for view in data.views], len(data.classes)) == (samples, widths, classes)


@pytest.mark.parametrize(("name", "cause"), [("reuters_triplets", "600 samples"), ("BBC4view_unreadable", "damaged")])
def test_real_files_that_cannot_be_used(real, name, cause):
    with pytest.raises(FedCVError, match=cause):
        read(real(f"multiview/layouts/{name}.mat"))
