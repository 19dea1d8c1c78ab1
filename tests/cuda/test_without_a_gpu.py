"""What can be checked of the CUDA path on any machine."""

import ast
from pathlib import Path

import pytest
import torch

import fedcv
from callbacks import Scaffold
from fedcv.engine.stacked.cohort import Cohort
from fedcv.testing.toy import ToyData
from tests.cuda.fake import fake_gpu
from tests.engine.every_algorithm import CASES, train, write_data
from tests.engine.test_stacking import Net
from tests.helpers import assert_same_weights

pytestmark = pytest.mark.slow

IN_OTHERS = {"SLA", "VSNorm", "CVAlign", "Scaffold", "FedAdam", "Quantize", "FedAvg", "FedYogi", "FedAdagrad", "FedBN"}


@pytest.mark.long
@pytest.mark.parametrize("case", [case for case in CASES if case not in IN_OTHERS])
def test_no_algorithm_mixes_the_devices_tensors_with_the_hosts(case):
    write_data()
    with fake_gpu() as gpu:
        _, summary = train(case, stack_clients=8, run_dir="run")
    assert gpu.uploaded and not summary["unstacked"].keys() - {"gate"}
    assert case not in ("action", "reid") or not summary["cuda_graphs"]["obstacle"]


def test_the_tests_for_a_gpu_import_no_extra():
    root, pending, imported = Path(__file__).parents[2], ["tests.conftest", "tests.cuda.test_on_a_gpu"], set()
    while pending:
        for node in ast.parse((root / f"{pending.pop().replace('.', '/')}.py").read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {
                    getattr(node, "module", alias.name) + end for alias in node.names for end in ("", f".{alias.name}")
                }
                pending += [
                    n
                    for n in names - imported
                    if n.startswith("tests.") and (root / f"{n.replace('.', '/')}.py").exists()
                ]
                imported |= names
    assert not [name for name in imported if name.startswith(("fedcv.deploy", "flwr", "hypothesis", "cryptography"))]


def fit(sizes, **options):
    model, options = Net(), {"rounds": 3, "stack_clients": 8, "evaluate_every": 9, **options}
    fedcv.Trainer(enable_progress_bar=False, **options).fit(model, ToyData(sizes, batch_size=8))
    return model


def test_more_steps_and_more_clients_add_no_wait_for_the_device():
    def waits(clients, epochs, rounds):
        with fake_gpu() as gpu:
            fit((16,) * clients, local_epochs=epochs, rounds=rounds)
        return gpu.waits.total()

    each_round = [waits(clients, epochs, 4) - waits(clients, epochs, 3) for clients, epochs in ((4, 2), (8, 6))]
    assert each_round[0] == each_round[1] <= 6


def test_a_lone_clients_steps_are_graphs():
    with fake_gpu():
        assert fedcv.Trainer(rounds=1, enable_progress_bar=False).fit(Net(), ToyData((24,)))["paths"] == {
            "train": "graphed"
        }


def test_the_allocators_cache_is_freed_before_a_smaller_stack_is_tried(monkeypatch):
    events, train = [], Cohort.train

    def small_device(cohort):
        events.append(len(cohort.jobs))
        if len(cohort.jobs) > 2:
            raise torch.OutOfMemoryError
        return train(cohort)

    monkeypatch.setattr(Cohort, "train", small_device)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    with fake_gpu():
        fit((8,) * 4, rounds=1)
    assert events[:4] == [4, "freed", 2, 2]


@pytest.mark.parametrize("by_backend", [False, True])
def test_queries_and_solvers_multiply_in_fp32_whatever_the_user_has_chosen(by_backend):
    matmul = torch.backends.cuda.matmul

    class Setting(fedcv.Query):
        def totals(self, model):
            return {"tf32": fedcv.Total()}

        def summands(self, client):
            yield {"tf32": fedcv.Summands(torch.full((8,), float(matmul.allow_tf32)))}

    class Asks(fedcv.Solver):
        queries = (Setting,)

        def solve(self, server):
            server.log("tf32", float(server.ask(Setting())["tf32"]) + matmul.allow_tf32)

    trainer = fedcv.Trainer(phases=[fedcv.Phase(train=False)], callbacks=[Asks()], enable_progress_bar=False)
    setattr(matmul, "fp32_precision", "tf32") if by_backend else torch.set_float32_matmul_precision("high")
    try:
        trainer.fit(Net(), ToyData((8, 8)))
        assert trainer.history[0]["tf32"] == 0 and matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_state_that_does_not_fit_on_the_device_is_parked_on_the_host():
    models, uploaded = [], []
    for memory in (2**32, 2**13):
        with fake_gpu(memory) as gpu:
            torch.manual_seed(0)
            models.append(fit((16,) * 4, callbacks=[Scaffold()], replay=False))
        uploaded.append(gpu.uploaded)
    assert_same_weights(*models)
    assert uploaded[1] > uploaded[0]
