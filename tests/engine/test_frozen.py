"""What frozen weights cost in memory and on disk."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import fedcv
from fedcv.engine.client.frozen import address
from fedcv.storage.checkpoint import read_server_state, read_weights
from fedcv.storage.tensors import save_tree
from tests.helpers import Quadratic, Quadratics, assert_same_weights, fit


class Ballast(Quadratic):
    def __init__(self, size=1000, value=1.0):
        super().__init__()
        self.ballast = nn.Parameter(torch.full((size,), value), requires_grad=False)


def run(model, ckpt_path=None, **options):
    return fit(model, Quadratics([1.0, 3.0]), ckpt_path, **{"rounds": 3, "keep_checkpoints": 3, **options})


@pytest.mark.parametrize("stack", [1, 2])
def test_the_server_the_module_and_a_stack_read_one_copy(stack, capsys):
    class Watch(fedcv.Callback):
        def on_round_end(self, server):
            print(address(server.weights["ballast"]))

        def on_train_end(self, client):
            print(address(client.start_weights["ballast"]), address(client.model.ballast))  # a list would be state

    class Scaled(Ballast):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * self.ballast.mean()

    trainer = fedcv.Trainer(rounds=2, accelerator="cpu", stack_clients=stack, callbacks=[Watch()])
    assert not trainer.fit(Scaled(), Quadratics([1.0, 3.0]))["unstacked"]
    places = capsys.readouterr().out.split()
    assert len(places) == 10 and len(set(places)) == 1


@pytest.mark.parametrize("write", [lambda weight: weight.data.add_(1), lambda weight: weight.numpy().__iadd__(1)])
def test_what_a_client_writes_into_them_does_not_reach_the_next(write):
    class Writing(Ballast):
        def on_train_start(self):
            write(self.ballast)

    assert run(Writing(), rounds=2).model.ballast.unique().tolist() == [3]


def test_a_run_writes_them_once_and_a_checkpoint_that_is_copied_away_still_resumes():
    whole = run(Ballast(100_000), run_dir="run").model
    files = list(Path("run/checkpoints").glob("*/frozen-*"))
    assert len(files) == 3 and len({file.stat().st_ino for file in files}) == 1
    assert Path("run/checkpoints/round-00003/server.safetensors").stat().st_size < 10_000
    shutil.copytree("run/checkpoints/round-00001", "away")
    shutil.rmtree("run")
    assert_same_weights(run(Ballast(100_000, value=2.0), "away", run_dir="branch").model, whole)
    shutil.rmtree("away")
    assert_same_weights(run(Ballast(100_000, value=2.0), "branch/checkpoints/round-00002").model, whole)
    next(Path("branch/checkpoints/round-00003").glob("frozen-*")).unlink()
    with pytest.raises(fedcv.FedCVError, match=r"frozen-\w+.safetensors is missing or damaged"):
        run(Ballast(100_000), "branch")


def test_a_checkpoint_of_the_first_format_has_them_among_the_others():
    whole, path = run(Ballast(), run_dir="run").model, Path("run/checkpoints/round-00001")
    state = read_server_state(path)
    state["server"]["catalogue"]["weights"] = read_weights(path, state)
    save_tree(path / "server.safetensors", state | {"format_version": 1})
    next(path.glob("frozen-*")).unlink()
    assert_same_weights(run(Ballast(value=2.0), path, run_dir="branch").model, whole)


def test_the_best_round_has_them_as_they_were_before_the_module_changed_them():
    class Drifting(Ballast):
        def on_train_start(self):
            self.ballast.data += self.trainer.round > 1

        def validation_step(self, batch, batch_idx):
            self.log("drift", self.ballast.mean())

    class Validated(Quadratics):
        def sites(self):
            return [
                fedcv.Site(site.name, site.train, site.samples, site.train, None, ("seen",)) for site in super().sites()
            ]

    options = {"rounds": 3, "monitor": "val/seen/drift", "monitor_mode": "min", "run_dir": "run"}
    done = fit(Drifting(), Validated([1.0, 3.0]), **options)
    assert [row["val/seen/drift"] for row in done.history] == [1, 2, 3]
    assert done.model.ballast.unique().tolist() == [1]
