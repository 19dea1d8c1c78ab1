"""The code in the docs, run as a reader would run it."""

import csv
import importlib
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from inspect import isclass, ismodule, signature
from pathlib import Path

import griffe
import numpy as np
import pytest

import fedcv
from fedcv.cli import main
from fedcv.engine.callback import CLIENT_HOOKS
from tests.helpers import Quadratic, Quadratics, fit

ROOT = Path(__file__).parents[1]
CONFIGURED = (fedcv.Trainer, fedcv.Callback, fedcv.ClientModule, fedcv.FederatedDataModule, fedcv.video.Encoder)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """The words after ``fedcv``. A command with DATA in it measures a figure, on data that we do not ship."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedcv") and "DATA" not in line]


def write_files(page):
    """Writes out each block that starts with a file's name. A study keeps one of its seeds."""
    for block in blocks(page, "(?:python|yaml)"):
        with Path(re.match(r"# (\w+\.\w+)", block)[1]).open("a", encoding="utf-8") as file:
            file.write(block.replace("seeds: [0, 1, 2]", "seeds: [0]"))


def summary_of(run):
    return json.loads(Path(run, "summary.json").read_text())


@pytest.fixture
def guide(monkeypatch):
    write_files("docs/paper.md")
    monkeypatch.delitem(sys.modules, "clipped", raising=False)


@pytest.fixture
def small_demo(tmp_path_factory):
    """Options that shrink --config demo. The tests share its rendered clips."""
    options = "--trainer.rounds=2 --data.subjects=3 --data.test_subjects=s3 --data.cameras=2 --data.unseen_cameras=2"
    cache = tmp_path_factory.getbasetemp() / "demo"
    return [*options.split(), "--data.num_clients=2", "--model.depth=1", f"--data.cache_dir={cache}"]


@pytest.mark.slow
def test_the_guides_algorithm_is_right_and_passes_its_check(guide, monkeypatch):
    monkeypatch.syspath_prepend(".")
    clipped = runpy.run_path("check_clipped.py")["Clipped"]
    # The changes are 2 and 6, so x and the usual length are 4. Then they are 0 and 4, which is clipped to 2.
    assert fit(Quadratic(lr=0.5), Quadratics([4, 12]), callbacks=[clipped(0.5)], wire="fp32").model.w.item() == 5


@pytest.mark.long
def test_the_guides_commands_end_with_a_tuned_table(guide, small_demo):
    for words in commands("docs/paper.md"):
        assert main([*words, *small_demo]) == 0
    assert summary_of("runs/1")["bytes_by_kind"]["up/length"] == 2 * 4
    report = Path("runs/study/report")
    assert (report / "tuning.csv").read_text().count("chosen") == 2 and "Clipped" in (report / "scores.tex").read_text()
    assert len(runpy.run_path("means.py")["results"]) == 2 and (report / "convergence.pdf").exists()


@pytest.mark.slow
def test_make_demo_ends_by_naming_a_report_that_compares_methods(small_demo, capsys):
    command = re.search(r"^demo:.*\n\t\S+/fedcv (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    assert main([*command.split(), *small_demo, "--model.random_features=16"]) == 0
    page = Path(re.search(r"The report is (.*)\.$", capsys.readouterr().out)[1]).read_text(encoding="utf-8")
    assert all(text in page for text in ("FedCVU", "Ridge", "against FedAvg", "Score against traffic", "synthetic"))


@pytest.mark.slow
def test_the_commands_for_running_train_resume_and_score(small_demo, capsys):
    printed = []
    for words in commands("docs/running.md"):
        assert main(words + small_demo * ("demo" in words)) == 0
        printed.append(capsys.readouterr().out)
    first, _, resumed, scored = printed
    assert first == resumed and first.startswith(scored)
    assert "momentum: 0.7" in Path("runs/2/config.yaml").read_text()


@pytest.mark.long
def test_the_study_of_momentum_draws_its_sweep(small_demo):
    write_files("docs/reports.md")
    for words in commands("docs/reports.md"):
        assert main(words + small_demo * (words[0] == "compare")) == 0
    header, *rows = Path("runs/momentum/report/sweep-of-momentum-scores.csv").read_text().splitlines()
    assert "Seen top-1" in header and [row.split(",")[1] for row in rows] == ["0.3", "0.6", "0.9", ""]
    assert Path("runs/momentum/report/sweep-of-momentum-score-by-value.svg").exists()


def test_the_table_of_hooks_is_complete():
    hooks = {name for name in vars(fedcv.Callback) if name.startswith("on_")} | {
        "adapt_model",
        "relative_work",
        "restore_model",
        "setup",
        *CLIENT_HOOKS,
    }
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(\w+)\(", page.partition("## Hooks")[2], re.MULTILINE)) == hooks


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README", *(f"docs/{name}" for name in ("actions", "reid", "clustering", "privacy"))])
def test_the_commands_of_a_guide_give_the_right_answers(page, manifest, small_demo, capsys):
    """Clips are synthetic features here."""
    _header, *rows = manifest.read_text().split()
    Path("people").mkdir()
    people = [
        f"../clips/{path},{camera},{label}-{subject}" for path, camera, label, subject in (r.split(",") for r in rows)
    ]
    Path("people/clips.csv").write_text("\n".join(["path,camera,label", *people]))
    for path in Path("clips").glob("*.npy") if page == "docs/reid" else ():  # so that subjects can be told apart
        np.save(path, np.load(path) + 3 * np.eye(6)[int(path.name[1])])
    shutil.copytree("clips", "new", ignore=shutil.ignore_patterns("*.csv", "[12]*"))
    Path("views").mkdir()
    for name in "ab":
        values = np.eye(3)[np.arange(60) % 3] + 0.1 * np.random.default_rng(ord(name)).normal(size=(60, 3))
        np.savetxt(f"views/{name}.csv", np.c_[range(60), values], "%g", ",", header="id,x,y,z", comments="")
    if page == "docs/clustering":  # which also lists a column's categories
        head, *rows = Path("views/b.csv").read_text().split()
        rows = [f"{row},{'cyst' if number % 3 else 'polyp'}" for number, row in enumerate(rows)]
        Path("views/b.csv").write_text("\n".join([f"{head},diagnosis", *rows]))
    assert commands(f"{page}.md")
    for words in commands(f"{page}.md"):
        small = {"demo_cluster", "multiview"} & set(words)
        assert main(words + ["--model.random_features=50"] * bool(small) + small_demo * ("demo" in words)) == 0, words
        if words[0] == "fit":
            run = max(Path("runs").glob("*/summary.json"), key=lambda path: path.stat().st_mtime_ns)
            check_run(run, words)
            assert ("assignments.csv" in capsys.readouterr().out) == run.with_name("assignments.csv").exists()
        elif words[0] == "predict":
            check_answers(Path(words[words.index("-o") + 1]).read_text() if "-o" in words else capsys.readouterr().out)
        elif words[0] == "inspect":
            assert re.search(r"\b(72|60) samples", capsys.readouterr().out)
        capsys.readouterr()


def check_run(path, words):
    summary = json.loads(path.read_text())
    assert ("privacy" in summary) == any("method/dp_" in word for word in words)
    if "privacy" in summary:  # on so few samples, the noise decides the scores
        assert 0 < summary["privacy"]["epsilon"] <= 8
    elif "demo" in words:  # which was too short to learn
        assert summary["rounds"] == 2 and summary["remarks"]["data"] == "synthetic"
    elif "views/" in words:
        check_answers(path.with_name("assignments.csv").read_text())
    else:
        assert max(score for name, score in summary["metrics"].items() if name.endswith(("top1", "acc", "cmc1"))) > 0.7


def check_answers(text):
    """A clip's name has the digits of its subject and action, and a sample's cluster is its id modulo 3."""
    rows = list(csv.DictReader(text.splitlines()))
    if "cluster" in rows[0]:
        assert len(rows) == 60 and len({row["cluster"] for row in rows}) == 3
        assert len({(row["cluster"], int(row["id"]) % 3) for row in rows}) == 3
        return
    assert len({row["path"] for row in rows}) == 24
    for row in (row for row in rows if row.get("rank", "1") == "1"):
        _, subject, action, _ = map(int, Path(row["path"]).stem)
        label = ("run", "sit", "wave")[action]
        assert row["match_label"] == f"{label}-p{subject + 1}" if "match_label" in row else row["label"] == label


@pytest.mark.slow
def test_the_reference_has_every_export_with_all_its_options(monkeypatch, caplog):
    monkeypatch.chdir(ROOT)
    extensions = griffe.load_extensions("dataclasses", "docs/site/reference.py")
    loader = griffe.GriffeLoader(extensions=extensions, search_paths=[ROOT], docstring_parser="google")
    for package in ("fedcv", "fedclust", "callbacks"):
        loader.load(package)
    modules = runpy.run_path("docs/site/reference.py")["MODULES"]
    assert {"fedcv", "fedcv.video", "fedclust", "callbacks"} <= set(modules)
    unexplained = []
    for module in map(importlib.import_module, modules):
        exports = {name: getattr(module, name) for name in getattr(module, "__all__", ()) if name != "__version__"}
        for name, export in ((name, export) for name, export in exports.items() if not ismodule(export)):
            entry = loader.modules_collection[f"{module.__name__}.{name}"]
            assert entry.is_public and entry.has_docstring, name  # or the page would leave it out
            sections = [section.value for section in entry.docstring.parsed if section.kind == "parameters"]
            if isclass(export) and issubclass(export, CONFIGURED):
                explained = {option.name for section in sections for option in section}
                options = {p.name for p in signature(export.__init__).parameters.values() if p.default is not p.empty}
                unexplained += [f"{name}.{option}" for option in options - explained]
    assert not unexplained
    assert not caplog.messages  # such as that a docstring names an argument that is gone


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            if path.parent.name == "reference":  # its headings are generated, and `make docs` checks them
                continue
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)


def test_the_readmes_python(manifest):
    (code,) = blocks("README.md", "python")
    scope = {}
    exec(code, scope)
    assert scope["summary"]["metrics"]["unseen/top1"] > 0.6


@pytest.mark.slow
def test_the_clustering_pages_python():
    np.savez("blobs.npz", **{name: np.eye(3)[np.arange(90) % 3] for name in "ab"}, y=np.arange(90) % 3)
    for code in blocks("docs/clustering-methods.md", "python"):
        scope = {}
        exec(code.replace("rounds=60", "rounds=10"), scope)
        assert scope["summary"]["metrics"]["acc"] == 1


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_runs_from_a_wheel():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "fedcv",
            "fedclust",
            "callbacks",
        }
        assert {"fedcv/py.typed", "fedcv/storage/configs-0.1.0.json"} <= set(wheel.namelist())
    script = "import sys; sys.path.insert(0, 'site'); import fedcv.cli as c; print(c.__file__); sys.exit(c.main())"
    demo = "fit --config demo --config method/fedcvu --trainer.rounds 8 --data.subjects 3 --data.test_subjects s3"
    demo += " --data.cameras 3 --data.unseen_cameras 2 --data.num_clients 2"
    done = subprocess.run([sys.executable, "-c", script, *demo.split()], capture_output=True, text=True, check=True)
    assert done.stdout.startswith(str(Path.cwd() / "site")) and "synthetic" in done.stderr
    assert json.loads(Path("runs/1/summary.json").read_text())["metrics"]["unseen/top1"] > 0.3  # chance is 0.125
