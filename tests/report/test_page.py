"""Reports on real runs of synthetic data."""

import csv
import json
import os
import re
import shutil
import subprocess
from html import escape, unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from fedcv.report import write_report
from fedcv.report.figures import embeddings
from tests.cli.test_command import run, summary
from tests.clust.test_federation import cluster, h2_recipe
from tests.engine.every_algorithm import train, write_data
from tests.helpers import Quadratic, Quadratics, fit

pytestmark = pytest.mark.slow

NAMES = ["<b>x</b>", "=1+1", "a_b&c"]
CAMERAS = [*NAMES[:2], "_$a$ 東"]

# Runs in a page of its own, which holds the report in frames as wide as a phone and as a desktop.
MEASURE = """<script>onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    smallest: Math.min(...[...page.querySelectorAll("svg text")].map(
      text => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a)),
    figures: page.querySelectorAll("svg").length,
    markup: page.querySelectorAll("b, script").length,
    loaded: page.defaultView.performance.getEntriesByType("resource").length,
    text: page.body.textContent})))</script>"""


def details(folder):
    return json.loads(Path(folder, "details.json").read_text())


def table(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def awkward(manifest, capsys):
    """A FedCVU run whose classes and cameras have names that could be taken for markup."""
    header, *rows = table(manifest)
    labels = dict(zip(("run", "sit", "wave"), NAMES, strict=True))
    with manifest.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *([p, CAMERAS[int(c) - 1], labels[k], s] for p, c, k, s in rows)])
    options = "--data.feature_frames 2 --model.width 8 --trainer.rounds 3 --trainer.accelerator cpu"
    assert run(f"fit --config clips --config method/fedcvu --data.path clips --data.unseen_cameras =1+1 {options}") == 0
    assert f"Its report is {Path('runs/1/report/index.html')}." in capsys.readouterr().out
    return Path("runs/1/report")


def test_a_fit_reports_what_it_scored_and_names_stay_text(awkward):
    counts, scores = np.array(details("runs/1")["confusion"]["values"]), summary("runs/1")["metrics"]
    assert counts.trace() / counts.sum() == pytest.approx(scores["unseen/top1"])
    right, total = np.sum(list(details("runs/1")["units"]["seen/top1"].values()), 0)
    assert right / total == pytest.approx(scores["seen/top1"])

    page = (awkward / "index.html").read_text(encoding="utf-8")
    assert "<b>" not in page and not re.search(r"""(src|href)=["'][^#]|url\([^#]""", page)
    assert all(f'<th scope="row"><span>{escape(name)}</span></th>' in page for name in NAMES)
    assert [row[0] for row in table(awkward / "confusion-matrix.csv")[1:]] == ["<b>x</b>", "'=1+1", "a_b&c"]
    assert set(table(awkward / "top-1-by-camera.csv")[0][1:]) == {"<b>x</b>", "'=1+1", "_$a$ 東"}
    assert r"| &lt;b&gt;x&lt;/b&gt; | =1+1 | a\_b&amp;c |" in (awkward / "confusion-matrix.md").read_text()
    latex = (awkward / "confusion-matrix.tex").read_text()
    assert r"\textless{}b\textgreater{}x\textless{}/b\textgreater{} &" in latex and r"a\_b\&c" in latex
    assert (awkward / "convergence.pdf").read_bytes().startswith(b"%PDF")
    assert set(NAMES) <= set(ElementTree.parse(awkward / "embeddings-by-label.svg").getroot().itertext())
    assert {"convergence", "score-against-traffic", "synchronisation-frequency"} < {
        p.stem for p in awkward.glob("*.svg")
    }


def test_the_page_fits_a_phone_and_a_desktop_in_a_real_browser(request, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    report = escape((request.getfixturevalue("awkward") / "index.html").read_text(encoding="utf-8"))
    frames = "".join(f'<iframe width="{width}" srcdoc="{report}"></iframe>' for width in (375, 1280))
    (tmp_path / "frames.html").write_text(f'<meta charset="utf-8">{frames}{MEASURE}', encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync hide-scrollbars dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "frames.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    for found in json.loads(unescape(re.search(r"<body>(.*)</body>", shown, re.DOTALL)[1])):
        assert found["overflow"] == found["markup"] == found["loaded"] == 0
        assert found["figures"] == 5 and found["smallest"] >= 10  # pixels
        assert all(name in found["text"] for name in (*NAMES, *CAMERAS))


def test_re_identification_and_clustering_record_details_that_agree_with_their_scores():
    write_data()
    scores = train("reid", run_dir="reid")[1]["metrics"]
    found = details("reid")
    assert [found["cmc"]["unseen"][k - 1] for k in (1, 5)] == pytest.approx([scores[f"unseen/cmc{k}"] for k in (1, 5)])
    assert found["cameras"]["2"]["mAP"] == pytest.approx(scores["unseen/mAP"])
    assert (write_report("reid").parent / "cmc.svg").exists()

    scores = cluster(h2_recipe, "views.npz", trainer={"run_dir": "h2"}).summary["metrics"]
    found = details("h2")
    assert np.trace(found["confusion"]["values"]) / 120 == pytest.approx(scores["acc"])
    assert np.sum(found["experts"]["values"], 1) == pytest.approx([100] * 6, abs=0.01)
    assert np.sum(found["class_make_up"]["values"], 1).tolist() == [20] * 6
    assert sorted(np.sum(found["view_make_up"]["values"], 1)) == [20] * 3 + [40] * 3
    assert "Expert usage" in write_report("h2").read_text(encoding="utf-8")


def test_runs_side_by_side_and_mistakes(capsys):
    for case in ("FedAvg", "Scaffold"):
        train(case, run_dir=case)
    assert run("report FedAvg Scaffold --baseline FedAvg --scores seen/loss,seen/top1") == 0
    assert "Of FedAvg's bytes" in capsys.readouterr().out and Path("report/seen-loss-against-fedavg.csv").exists()
    Path("report/notes.md").write_text("mine")
    assert run("report FedAvg -o report") == 0
    assert not Path("report/seen-loss-against-fedavg.csv").exists() and Path("report/notes.md").exists()

    Path("mine").mkdir()
    Path("mine/index.html").write_text("mine")
    Path("Scaffold/summary.json").write_text("{")
    for options, message in {
        "FedAvg -o mine": "would replace your",
        "FedAvg --baseline FedAvh": "Did you mean FedAvg?",
        "FedAvg --scores seen/top2": "Did you mean seen/top1?",
        "mine": "neither a run nor a study",
        "nowhere": "no folder nowhere",
        "Scaffold": "summary.json is damaged",
    }.items():
        assert run(f"report {options}") == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in Path("mine").iterdir()] == ["index.html"]


def test_a_run_without_scores_has_a_page_too():
    fit(Quadratic(), Quadratics([1, 2]), run_dir="plain")
    assert "train/loss" in write_report("plain").read_text(encoding="utf-8")


def test_a_run_that_was_scored_once_draws_no_curve_and_is_named_as_a_run():
    fit(Quadratic(), Quadratics([1, 2]), rounds=1, run_dir="runs/1")
    folder = write_report("runs/1").parent
    assert not list(folder.glob("*.svg")) and table(folder / "scores.csv")[1][0] == "Run 1"


@pytest.mark.parametrize(("varying", "method"), [(0, "Principal"), (2, "Principal"), (3, "t-SNE")])
def test_components_that_do_not_vary_are_left_out_of_the_map(varying, method):
    points = np.c_[np.zeros((8, 4)), np.random.default_rng(0).normal(size=(8, varying))]
    (figure,) = embeddings({"points": points.tolist(), "colourings": {"label": ["a", "b"] * 4}, "note": ""})
    assert method in figure.note
