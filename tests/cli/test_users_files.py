"""No command replaces a file of the user's, a finished run stays as it is, and no option is ignored silently."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cli.test_command import quick, run  # noqa: F401
from tests.report.test_page import table

pytestmark = pytest.mark.slow

NAMES = [
    *("config.yaml", "metrics.csv", "summary.json", "details.json", "assignments.csv", "ledger.json", "study.json"),
    *("model.safetensors", "origin.safetensors", "calibrated.safetensors", "model.onnx", "index.html", "scores.csv"),
    *("checkpoints/round-00001/notes", "checkpoints/round-1.partial", "report/index.html", "fit.log", ".a.partial"),
    *("server/server.crt", "server/ca.crt", "north/ca.crt", "north/north.key", "logs/version_0/metrics.csv"),
]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_every_writing_command_keeps_files_that_have_our_files_names(quick, capsys):  # noqa: F811
    np.savez("views.npz", a=np.eye(3)[np.arange(30) % 3], b=np.eye(3)[np.arange(30) % 3], y=np.arange(30) % 3)
    assert run(f"{quick} --config method/calibrate --trainer.run_dir done") == 0
    Path("study.yaml").write_text(f"options: {quick[4:]}")
    cluster = "fit --config multiview --config method/kmeans --data.path views.npz --trainer.run_dir mine"
    commands = [
        *(f"{cluster} {more}" for more in ("", "--trainer.overwrite true", "--ckpt_path last")),
        "compare study.yaml -o mine --overwrite",
        "report done -o mine",
        "keys mine --host 127.0.0.1 --sites north",
        "export done -o mine/model.onnx",
        "predict done clips -o mine/assignments.csv",
        "calibrate done clips -o mine/calibrated.safetensors",
    ]
    alone = [([name], commands[1]) for name in NAMES[:6] + NAMES[7:9] + NAMES[13:15]] + [([NAMES[20]], commands[5])]
    for names, command in [*((NAMES, command) for command in commands), *alone]:
        shutil.rmtree("mine", ignore_errors=True)
        for path in (Path("mine", name) for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("mine")
        before, status = contents("mine"), run(command)
        assert before.items() <= contents("mine").items(), (names, command)
        assert "overwrite true" not in capsys.readouterr().err and status in (0, 2)


def test_a_resume_leaves_a_finished_run_and_refuses_what_it_cannot_honour(quick, capsys, caplog):  # noqa: F811
    assert run(f"{quick} --config method/quantize") == 0
    before, again = contents("runs"), "fit --config runs/1/config.yaml --ckpt_path last"
    assert run(f"{again} --model.lr 0.5") == 0 and "The change of model.lr has no effect" in caplog.text
    for change, name in (("model.heads 1", "model.heads was 4"), ("trainer.callbacks.bits 2", "Quantize.bits was 8")):
        for more in ("", "--trainer.rounds 3"):
            assert run(f"{again} --{change} {more}") == 2 and name in capsys.readouterr().err
    assert contents("runs") == before
    assert run(f"{again} --model.lr 0.001 --trainer.rounds 3") == 0 and len(table("runs/1/metrics.csv")) == 4


@pytest.mark.parametrize(
    ("options", "unused"),
    [
        (
            "--trainer.patience 2 --data.test_fraction 0.3 --data.test_subjects p1",
            {"trainer.patience", "data.test_fraction"},
        ),
        ("--trainer.local_epochs 2 --trainer.local_steps 1", {"trainer.local_epochs"}),
        ("--config method/ridge --model.lr 0.1", {"model.lr", "model.width"}),
        (
            "--config method/centralized --trainer.wire fp32 --model.random_features 8",
            {"trainer.wire", "model.random_features"},
        ),
        ("", set()),
    ],
)
def test_an_option_without_an_effect_is_named(quick, options, unused, caplog):  # noqa: F811
    assert run(f"{quick} {options}") == 0
    assert {message.split()[0] for message in caplog.messages if "has no effect" in message} == unused


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 50_000, "levels deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "levels deep"),
        ("a: &a {b: *a}", "contains itself"),
        (
            "a0: &a0 {b: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(18)),
            "expand to more",
        ),
        ("include: [0.yaml]", "includes more than"),
    ],
    ids=["deep", "deep by aliases", "circle", "merges", "includes"],
)
def test_yaml_without_end_is_refused(text, message, capsys):
    for number in range(30):
        Path(f"{number}.yaml").write_text(f"include: [{number + 1}.yaml, {number + 1}.yaml]" if number < 29 else "{}")
    Path("endless.yaml").write_text(text)
    assert run("fit --config endless.yaml") == 2 and message in capsys.readouterr().err
