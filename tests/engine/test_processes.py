"""Runs over several processes, all on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from fedcv.engine.processes.group import Processes
from fedcv.engine.processes.ranks import balance
from fedcv.storage.tensors import load_tree
from tests.cli.test_command import run, summary
from tests.engine.every_algorithm import CASES, train, train_equal_clients, write_data

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")

# By itself, torchrun would listen on every interface.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore
from torch.distributed.run import main
if sys.argv[4] == "0":
    listener = socket.create_server(address := ("127.0.0.1", int(sys.argv[2]))).detach()
    store = TCPStore(*address, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener)
main()
"""


def test_jobs_are_balanced_by_size():
    assert balance([1, 9, 2, 2, 4], 2) == [[1], [0, 2, 3, 4]]
    assert balance([3, 3, 3, 3], 2) == [[0, 1], [2, 3]]
    assert balance([5], 3) == [[0], [], []]


def test_a_run_that_fails_leaves_no_thread_that_could_abort_pythons_shutdown(monkeypatch):
    def threads():
        return sum(path.read_text().startswith("pt_gloo") for path in Path("/proc/self/task").glob("*/comm"))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    processes = Processes(SimpleNamespace(strategy=None, global_rank=0, world_size=2, local_rank=0))
    try:
        with pytest.raises(KeyError), processes, processes.first():
            raise KeyError
    finally:
        dist.destroy_process_group()
    assert not threads()


@pytest.mark.slow
@pytest.mark.long
def test_two_nodes_through_torchrun_equal_one_process_for_every_algorithm():
    write_data()
    train("all", run_dir="one", keep_checkpoints=9)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    options = "--master-addr 127.0.0.1 --local-addr 127.0.0.1 --nnodes 2 -m tests.engine.every_algorithm"
    nodes = [
        subprocess.Popen(
            [sys.executable, "-c", TORCHRUN, *f"--master-port {port} --node-rank {node} {options}".split()],
            env=environment,
        )
        for node in range(2)
    ]
    try:
        alone = {case: train(case, stack_clients=1) for case in CASES}
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    for case, (model, result) in alone.items():
        assert summary(f"two/{case}")["bytes_by_kind"] == result["bytes_by_kind"], case
        for rank in range(2):
            ended = load_tree(Path(f"{case}-{rank}"))
            assert ended["metrics"] == result["metrics"], case
            torch.testing.assert_close(ended["weights"], dict(model.state_dict()), rtol=0, atol=0, msg=case)
    train("all", "two/all/checkpoints/round-00002", run_dir="back")
    for folder, tolerance in (("resumed", 0), ("back", 0), ("stacked", 1e-3)):
        found, expected = (load_file(f"{name}/model.safetensors") for name in (folder, "one"))
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, msg=folder)
    model, result = train_equal_clients(stack_clients=1)
    torch.testing.assert_close(load_file("summed/model.safetensors"), dict(model.state_dict()), rtol=0, atol=1e-4)
    assert summary("summed")["bytes_by_kind"] == result["bytes_by_kind"]
    assert summary("summed")["paths"] == {"train": "replayed"}


@pytest.mark.long
def test_a_dead_process_ends_the_run_with_a_message_and_one_process_resumes_it(manifest):
    Path("callbacks.py").write_text("raise RuntimeError('a file of this name must not hide the algorithms')\n")
    options = "--data.feature_frames 2 --model.width 8 --model.depth 1 --trainer.accelerator cpu --trainer.devices 2"
    options += " --config method/fedprox"
    command = [sys.executable, "-m", "fedcv", *f"fit --config clips --data.path clips {options}".split()]
    first = subprocess.Popen([*command, "--trainer.rounds=9999"], stderr=subprocess.PIPE, text=True)
    try:
        while not Path("runs/1/metrics.csv").exists() and first.poll() is None:
            time.sleep(0.05)
        (second,) = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
        os.kill(int(second), signal.SIGKILL)
        error = first.communicate(timeout=60)[1]
    finally:
        first.kill()
    assert first.returncode in (1, 2) and "stops too" in error and "Traceback" not in error
    assert error.count("Training: ") == 1 and [path.name for path in Path("runs").iterdir()] == ["1"]

    rounds = len(Path("runs/1/metrics.csv").read_text().splitlines()) + 1
    assert run(f"fit --config runs/1 --ckpt_path last --trainer.devices 1 --trainer.rounds {rounds}") == 0
    assert json.loads(Path("runs/1/summary.json").read_text())["rounds"] == rounds
