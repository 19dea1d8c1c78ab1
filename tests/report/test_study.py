import re
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import yaml

from fedcv.run.configs import shipped_configs
from fedcv.study import runner
from fedcv.study.design import design_study
from tests.cli.test_command import run
from tests.engine.test_refusals import disk
from tests.processes import Command
from tests.report.test_page import table

STUDY = """
options: --config clips --data.feature_frames 2 --model.width 8 --model.depth 1 --trainer.local_epochs 1
methods:
  FedAvg: --config method/fedavg
  Broken: --model.widht 8
  "<b>x</b> & =1": {config: mine.yaml, trainer.callbacks.mu: 0.5}
folds:
  camera 1: --data.unseen_cameras 1
  camera 2: --data.unseen_cameras 2
baseline: FedAvg
"""


def design(text, *extra):
    return design_study("mine", yaml.safe_load(text), list(extra), "/my data")


def test_a_grid_crosses_methods_folds_and_seeds():
    found = design(
        r"""
        options: --data.path {root}/a --data.sites 'C:\my sites.csv'
        methods: [fedavg, own.yaml]
        grid: {model.lr: [0.1, 0.2], size: {small: --model.width 8}}
        seeds: [3, 4]
        baseline: fedavg
        """,
        "--trainer.rounds=1",
    )
    assert len({case.folder for case in found.cases}) == 8
    assert (found.cases[3].row, found.cases[3].repeat) == ("own.yaml, model.lr=0.2, small", "seed 3")
    assert found.cases[2].arguments == [
        *("--data.path", "/my data/a", "--data.sites", r"C:\my sites.csv", "--model.lr=0.2", "--model.width", "8"),
        *("--config", "method/fedavg", "--trainer.rounds=1", "--seed_everything", "3"),
    ]
    assert [table.baseline for table in found.comparisons] == [f"fedavg, model.lr={lr}, small" for lr in (0.1, 0.2)]
    (sweep,) = design("grid: {model.lr: [1, 2]}\nbaseline: model.lr=2").comparisons
    assert (sweep.rows, sweep.baseline) == (["model.lr=1", "model.lr=2"], "model.lr=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: [fedavg]", "Did you mean methods?"),
        ("methods: [fedavg]\nbaseline: fedavh", "Did you mean fedavg?"),
        ("methods: {a: fedavg}", "options of fedcv fit"),
        ("seeds: [1, 1]", "each seed once"),
        ("seeds: 0, 1", "whole numbers"),
        ("options: --a 'b", "never closed"),
        ("options: --data.path {root}", "--root"),
        (f"grid: { {name: [*range(10)] for name in 'abcdef'} }", "limit"),
    ],
)
def test_a_mistake_in_a_study_is_named_before_any_run(text, message, capsys):
    Path("study.yaml").write_text(text)
    assert run("compare study.yaml") == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("study", shipped_configs(studies=True))
def test_the_shipped_studies_have_valid_options(study, capsys):
    assert run(f"compare {study} --root . --dry_run") == 0
    commands = capsys.readouterr().out.splitlines()
    for line in (commands[0], commands[-1]):
        assert run(f"{line.partition(': fedcv ')[2]} --print_config") == 0
    named = {words[i + 1] for words in map(str.split, commands) for i, word in enumerate(words) if word == "--config"}
    assert named <= shipped_configs().keys()


@pytest.mark.long
def test_a_killed_study_resumes_without_repeating_and_a_failure_is_recorded(manifest, capsys):
    Path("study.yaml").write_text(STUDY)
    Path("mine.yaml").write_text("include: method/fedprox")
    command = "compare study.yaml --data.path clips --trainer.rounds 3 --jobs 1"
    first = Command(".", *command.split())
    first.until(lambda: len(list(Path().glob("runs/study/*/*/metrics.csv"))) >= 2)
    first.kill()
    finished = {path: path.stat().st_mtime_ns for path in Path("runs/study").rglob("summary.json")}
    assert 1 <= len(finished) < 4

    assert run(command) == 2
    out, error = capsys.readouterr()
    assert "2 of 6 runs failed" in error and " left." in error and "<b>x</b> & =1" in out
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert [(row[0], row[-1]) for row in table("runs/study/report/scores.csv")[1:]] == [
        ("FedAvg", "2"),
        ("Broken", "0"),
        ("<b>x</b> & =1", "2"),
    ]
    page = Path("runs/study/report/index.html").read_text(encoding="utf-8")
    assert "Did you mean --model.width?" in page and "Over test units" in page and "<b>" not in page

    Path("mine.yaml").write_text("include: method/moon")
    assert run(command) == 2
    assert "with other options or configs" in capsys.readouterr().err


@pytest.mark.slow
def test_a_study_says_how_far_a_long_run_is(manifest, monkeypatch, capsys):
    def once_it_has_trained(sentinels, timeout):
        ended = wait(sentinels)
        return ended if timeout > runner._FIRST_WORD else []

    monkeypatch.setattr(runner, "wait", once_it_has_trained)
    Path("study.yaml").write_text(f"{STUDY.splitlines()[1]} --trainer.rounds 1")
    assert run("compare study.yaml --data.path clips") == 0
    assert re.search(r"\(seed 0\): .* per client", capsys.readouterr().err)


@pytest.mark.slow
def test_a_study_keeps_its_runs_until_those_that_repeat_them_have_finished(manifest, capsys):
    def compare(options):
        Path("study.yaml").write_text(f"{STUDY.splitlines()[1]} --trainer.rounds 1 {options}")
        return run("compare study.yaml --data.path clips --overwrite")

    assert compare("") == 0
    before = disk("runs")
    assert compare("--data.num_clients 900") == 2 and disk("runs") == before
    assert "only 54 training clips" in capsys.readouterr().err
    assert compare("--model.lr 0.1") == 0 and not list(Path().rglob(".replaced"))
