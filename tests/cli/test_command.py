import json
from pathlib import Path

import pytest
import yaml

from fedcv.cli import main
from fedcv.run.configs import read_config, shipped_configs

CLUSTERING = [name for name in shipped_configs() if name.startswith(("method/h2", "method/fmcsc"))]
FROM_SUMS = ["method/ridge", "method/cca", "method/linear_cca", "method/kmeans"]  # they have tests of their own
COMPARISON = "feddmvc fcuif hfmvc dsimvc proimp hcp_imsc energy_dimc"  # so have these
APART = [*CLUSTERING, *FROM_SUMS, "method/finetune", *(f"method/{name}" for name in COMPARISON.split())]
METHODS = [name for name in shipped_configs() if name.startswith("method/") and name not in APART]


@pytest.fixture
def quick(manifest):
    """The start of a command that trains in a moment."""
    options = "--data.unseen_cameras [3] --data.feature_frames 2 --model.width 8 --trainer.rounds 2"
    return f"fit --config clips --data.path clips --trainer.accelerator cpu {options}"


def run(command):
    try:
        return main(command.split())
    except SystemExit as stop:
        return stop.code


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_overlay_trains_and_its_run_can_be_tested(quick, method, capsys):
    assert run(f"{quick} --trainer.local_epochs 1 --config {method}") == 0
    assert "runs/1" in capsys.readouterr().out
    assert run("test --config runs/1/config.yaml --json") == 0
    assert json.loads(capsys.readouterr().out) == summary("runs/1")["metrics"]


def test_overlays_combine_in_any_order_and_options_reach_the_last_callback(capsys):
    configs = "--config method/fedopt --config nixmas --config method/fedcvu --config model/paper"
    assert run(f"fit {configs} --trainer.callbacks.staleness 1 --model.lr 3e-4 --print_config") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    callbacks = config["trainer"]["callbacks"]
    assert [entry["class_path"].split(".")[-1] for entry in callbacks] == ["FedAdam", "VSNorm", "CVAlign", "SLA"]
    assert callbacks[-1]["init_args"]["staleness"] == 1
    assert (config["model"]["init_args"]["width"], config["model"]["init_args"]["lr"]) == (512, 3e-4)
    assert (config["data"]["init_args"]["num_clients"], config["data"]["init_args"]["unseen_cameras"]) == (20, [4, 5])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", "inspect"),
        ("fit --help", "--trainer.local_epochs"),
        ("fit --help", "method/fedcvu"),
        ("fit --help", "Cameras that never train"),
        ("fit --config demo --model.help fedcv.video.ActionClient", "Attention heads"),
        ("fit --trainer.callbacks.help callbacks.SLA", "staleness"),
    ],
)
def test_help(command, expected, capsys):
    assert run(command) == 0
    assert expected in capsys.readouterr().out


def test_inspect(manifest, capsys):
    assert run("inspect clips --json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["samples"], found["classes"], found["cameras"]) == (72, 3, 3)
    assert run(f"inspect {manifest}") == 0
    assert "wave (24)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_moved_run_resumes_from_another_folder_and_the_seed_counts(quick, monkeypatch):
    constant = f"{quick} --config method/fedcvu --trainer.lr_schedule constant"
    assert run(f"{constant} --trainer.run_dir a --trainer.overwrite true --seed_everything 7") == 0
    for folder, seed in (("whole", 7), ("other", 8)):
        assert run(f"{constant} --trainer.run_dir {folder} --trainer.rounds 3 --seed_everything {seed}") == 0
    Path("a").rename("moved")
    monkeypatch.chdir("moved")
    assert run("fit --config config.yaml") == 2  # overwrite is not remembered
    assert run("fit --config config.yaml --ckpt_path last --trainer.rounds 3") == 0
    models = [Path(folder, "model.safetensors").read_bytes() for folder in (".", "../whole", "../other")]
    assert models[0] == models[1] != models[2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--config method/fedcuv", "Did you mean method/fedcvu?"),
        ("--config fedprox", "Did you mean method/fedprox?"),
        ("--trainer.round_s 3", "Did you mean --trainer.rounds?"),
        ("--data.unseen_camera_s 3", "Did you mean --data.unseen_cameras?"),
        ("--model.widht 3", "Did you mean --model.width?"),
        ("--config method/sla --trainer.callbacks.budgte 1", "budget?"),
        ("--trainer.rounds many", "trainer.rounds"),
        ("--model.width 10", "multiple of heads"),
        ("--data.path nowhere", "nowhere does not exist"),
        ("--data.unseen_cameras 9", "no camera 9"),
        ("--data.num_clients 999", "training clips"),
        ("--trainer.callbacks+=mine.Rule", "mine"),
        ("--model.depth 6 --config method/sla --trainer.callbacks.budget 0.1", "mandatory blocks"),
        ("--config method/sla --trainer.callbacks.budget 7", "SLA: budget must be"),
        ("--config method/feddyn --config method/fedcvu", "FedDyn cannot be combined with SLA"),
        ("--trainer.run_dir clips/clips.csv", "is a file"),
        ("--ckpt_path last", "needs a run"),
        ("--config broken.yaml", "broken.yaml, line 2"),
        ("--config misspelt.yaml", "Did you mean --trainer.rounds?"),
        ("--config twice.yaml", "trainer is given twice"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_no_run(quick, mistake, message, capsys):
    Path("broken.yaml").write_text("trainer:\n\trounds: 3\n")
    Path("misspelt.yaml").write_text("trainer:\n  rouns: 3\n")
    Path("twice.yaml").write_text("trainer:\n  rounds: 3\ntrainer:\n  local_epochs: 2\n")
    assert run(f"{quick} {mistake}") == 2
    error = capsys.readouterr().err.partition("error: ")[2]
    assert message in error and len(error) < 500
    assert not list(Path().glob("runs/*"))


def test_a_users_own_config_yaml_is_not_replaced(quick):
    Path("config.yaml").write_text("trainer: {rounds: 1}\n")
    assert run(f"{quick} --config config.yaml --trainer.run_dir .") == 2
    assert Path("config.yaml").read_text() == "trainer: {rounds: 1}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_is_read_as_people_mean_it(encoding):
    Path("a.yaml").write_bytes("a:\xa0[1e-4, 010, 10, 2024-01-02, 1:30, é, true, NO]\r\n".encode(encoding))
    assert read_config(Path("a.yaml")) == {"a": [1e-4, "010", 10, "2024-01-02", "1:30", "é", True, "NO"]}


def test_names_on_the_command_line_are_kept_as_typed(capsys):
    assert run("fit --config clips --data.unseen_cameras [010,NO,4] --data.test_subjects 1.10 --print_config") == 0
    data = yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]
    assert (data["unseen_cameras"], data["test_subjects"]) == (["010", "NO", 4], "1.10")


RULE = """
import fedcv

class {name}(fedcv.Callback):
    def __init__(self, value: float = 1.0):
        self.value = value

    def on_round_end(self, server):
        server.log("mine", self.value)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "class_path"),
    [
        ("my_rule.py", "my_rule.Rule"),
        ("callbacks.py", "callbacks.Rule"),
        ("callbacks.py", "callbacks.FedProx"),
        ("callbacks/mine.py", "callbacks.mine.Rule"),
    ],
)
def test_a_callback_in_the_working_folder_runs_beside_ours(quick, file, class_path):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(RULE.format(name=class_path.split(".")[-1]))
    assert run(f"{quick} --config method/fedprox --trainer.callbacks+={class_path} --trainer.callbacks.value 0.5") == 0
    assert run("fit --config runs/1/config.yaml --ckpt_path last --trainer.rounds 3") == 0
    assert Path("runs/1/metrics.csv").read_text().splitlines()[-1].endswith(",0.5")


def test_an_ordinary_lightning_module_runs_from_yaml():
    Path("mine.yaml").write_text(
        "model: tests.engine.test_lightning.Classifier\ndata: tests.engine.test_lightning.Points\n"
        "trainer:\n  partitioner: {class_path: fedcv.IID, init_args: {num_clients: 3}}\n"
        "  logger: {class_path: lightning.pytorch.loggers.CSVLogger, init_args: {save_dir: logs}}\n"
    )
    assert run("fit --config mine.yaml --config method/scaffold --trainer.rounds 2") == 0
    assert summary("runs/1")["clients"] == 3
    assert list(Path("logs").rglob("metrics.csv"))


def test_a_config_includes_others_where_the_key_stands(capsys):
    Path("mine.yaml").write_text("trainer: {rounds: 1, patience: 9}\ninclude: [nixmas]\nmodel: {init_args: {width: 8}}")
    assert run("fit --config mine.yaml --print_config") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["trainer"]["rounds"], config["trainer"]["patience"], config["model"]["init_args"]["width"]) == (
        30,
        9,
        8,
    )
    Path("mine.yaml").write_text("include: mine.yaml")
    assert run("fit --config mine.yaml") == 2 and "includes itself" in capsys.readouterr().err
