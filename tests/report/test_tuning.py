"""Sweeps over a method's own options, and tuning on validation data."""

import json
from pathlib import Path

import pytest
import yaml

from fedcv.report import load_study
from fedcv.study.cases import Design
from fedcv.study.tuning import draw_settings
from tests.cli.test_command import run
from tests.report.test_page import table

OPTIONS = """options: >
  --config clips --data.path clips --data.feature_frames 2 --model.width 8 --model.depth 1 --trainer.rounds 2
  --data.test_subjects p4 --trainer.accelerator cpu
"""


@pytest.fixture(autouse=True)
def no_drawings(monkeypatch):
    for name in ("convergence", "against_bytes", "embeddings"):
        monkeypatch.setattr(f"fedcv.report.figures.{name}", lambda *_: [])


def compare(text, more=""):
    Path("study.yaml").write_text(OPTIONS + text)
    return run(f"compare study.yaml --jobs 1 {more}")


def configs(text, capsys):
    """By row, the whole config that its run would have."""
    assert compare(text, "--dry_run") == 0
    found = {}
    for line in capsys.readouterr().out.splitlines():
        assert run(f"{line.partition(': fedcv ')[2]} --print_config") == 0
        found[line.partition(" (")[0]] = yaml.safe_load(capsys.readouterr().out)
    return found


@pytest.mark.slow
def test_a_grid_reaches_a_methods_own_option_and_the_others_run_once(capsys):
    found = configs("methods: [fedavg, fedprox]\ngrid: {trainer.callbacks.mu: [0.02, 1.0]}", capsys)
    assert {row: [c["init_args"]["mu"] for c in each["trainer"]["callbacks"]] for row, each in found.items()} == {
        "fedavg": [],
        "fedprox, trainer.callbacks.mu=0.02": [0.02],
        "fedprox, trainer.callbacks.mu=1.0": [1.0],
    }


@pytest.mark.slow
def test_no_overlay_overrides_a_grid_and_any_callback_is_reached(capsys):
    text = "grid: {trainer.lr_scale: [0.3]}\nmethods:\n  fedcvu_plus:\n    grid: "
    text += "{trainer.callbacks.temperature: [0.9], trainer.callbacks.CVAlign.momentum: [0.1]}"
    ((trainer,),) = [[config["trainer"]] for config in configs(text, capsys).values()]
    own = {callback["class_path"].rpartition(".")[2]: callback["init_args"] for callback in trainer["callbacks"]}
    assert (trainer["lr_scale"], own["CVAlign"]["temperature"], own["CVAlign"]["momentum"]) == (0.3, 0.9, 0.1)
    assert own["FedAvgM"]["momentum"] == 0.3 and list(own)[-1] != "CVAlign"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: [fedavg, fedprox]\ngrid: {trainer.callbacks.muu: [1]}", "nearest are trainer.callbacks.mu"),
        ("methods: [fedavg]\ntune: {over: {model.lrr: [1, 2]}}", "nearest are model.lr"),
        ("methods: {moon: {tune: {trainer.callbacks.rho: [1]}}}", "moon has no option trainer.callbacks.rho"),
        ("grid: {model.lr: [1, 2]}\nfolds: {a: --model.lr 3}", "sets for every run"),
        ("tune: {over: {model.lr: [1, 2]}, score: seen/top1}", "would choose by test data"),
        ("tune: {over: {model.lr: [1, 2]}, trials: 3}", "every method gets 3 trials"),
        ("tune: {over: {model.lr: {low: 0, high: 1}}}", "scale: linear"),
        ("tune: {trials: 3}", "nothing to try"),
    ],
)
def test_a_mistake_is_refused_before_the_first_run(text, message, capsys):
    assert compare(text) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.parametrize("count", range(2, 13))
def test_trials_differ_and_reach_both_ends_of_each_option(count):
    drawn = draw_settings({"a": [1, 2, 3], "b": [10, 20, 30, 40]}, count)
    assert len({(one["a"], one["b"]) for one in drawn}) == count
    assert {1, 3} <= {one["a"] for one in drawn} and {10, 40} <= {one["b"] for one in drawn}
    assert [one["a"] for one in draw_settings({"a": {"low": 0.01, "high": 1}}, 3)] == [0.01, 0.1, 1]


@pytest.mark.slow
def test_tuning_without_validation_data_stops_after_one_trial(manifest, capsys):
    assert compare("tune: {over: {model.lr: [0.1, 0.2]}}") == 2
    assert "no validation scores" in capsys.readouterr().err and len(list(Path().rglob("summary.json"))) == 1


@pytest.mark.long
def test_validation_scores_choose_and_a_diverged_run_is_shown_as_such(manifest, capsys):
    text = """methods: [fedavg, ditto]
tune: {over: {model.lr: [1.0e-9, 0.03, 1.0e+30]}, options: --data.val_subjects p3}
folds: {calm: "", wild: --trainer.lr_scale 1.0e+35}
"""
    assert compare(text.replace(", wild: --trainer.lr_scale 1.0e+35", "")) == 0
    assert Design.load(Path("runs/study")).chosen == {"fedavg": {"model.lr": 0.03}, "ditto": {"model.lr": 0.03}}
    assert [row[3] for row in table("runs/study/report/tuning.csv")[1:4]] == ["", "chosen", "diverged"]
    assert [row[2] for row in table("runs/study/report/scores.csv")] == ["Seen top-1 model", "global", "personal"]
    frame = load_study("runs/study")
    assert frame.query("stage == 'tuning'").score.dropna().str.match("val/|bytes|seconds").all()
    assert frame.query("stage == 'final' and score == 'seen/top1'")[
        ["method", "model", "model.lr"]
    ].values.tolist() == [
        ["fedavg", "global", 0.03],
        ["ditto", "personal", 0.03],
    ]

    for path in Path("runs/study/tuning").rglob("summary.json"):  # test scores that say the opposite
        held = json.loads(path.read_text())
        held["metrics"]["seen/top1"] = 1 - held["metrics"]["val/seen/top1"]
        path.write_text(json.dumps(held))
    capsys.readouterr()
    assert compare(text.replace(", 1.0e+30", "")) == 2
    out, error = capsys.readouterr()
    assert "4 finished, 0 to do" in error and "2 finished, 2 to do" in error
    assert out.count("1 of 2 diverged") == 4 and "model.lr, 0.03, lies at the upper edge" in out
    assert load_study("runs/study").query("fold == 'wild'").status.tolist() == ["diverged"] * 2


@pytest.mark.slow
def test_tuning_varies_only_the_options_that_a_method_reads(capsys):
    def tried(over):
        assert compare(f"methods: [fedavg, ridge]\ntune: {{trials: 2, over: {over}}}", "--dry_run") == 0
        trials = [line.split() for line in capsys.readouterr().out.splitlines() if "(trial" in line]
        return {words[0]: {word.partition("=")[0] for word in words if "=" in word} for words in trials}

    assert tried("{model.lr: [0.1, 0.2]}") == {"fedavg": {"--model.lr"}}
    found = tried("{model.lr: [0.1, 0.2], model.random_features: [8, 16], model.crop: [0.5, 1]}")
    assert found == {"fedavg": {"--model.lr", "--model.crop"}, "ridge": {"--model.random_features", "--model.crop"}}
    assert compare("methods: {ridge: {tune: {model.lr: [0.1, 0.2]}}}") == 2
    assert "ridge tunes model.lr, which has no effect" in capsys.readouterr().err
