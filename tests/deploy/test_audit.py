"""A site's audit log, and the scores that it lets out."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torchmetrics import MaxMetric, MeanSquaredError
from torchmetrics.classification import (
    BinaryAUROC,
    BinaryRecall,
    MulticlassAccuracy,
    MulticlassCohenKappa,
    MulticlassF1Score,
    MulticlassRecall,
)

from fedclust.metrics import ClusterAccuracy
from fedcv.cli import main
from fedcv.deploy.audit import AuditLog
from fedcv.deploy.scores import without_few
from fedcv.engine.message import bytes_by_kind
from fedcv.engine.scores import Recorder, merge_scores
from tests.deploy.test_policy import logged, real


def inspect(path, capsys):
    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_log_has_every_message_that_left_and_inspect_sums_it_up(capsys):
    run = real(rounds=2)
    answers = [answer for site, _, answer in run.wires.log if site == "b"]
    sent = [reply for answer in answers for reply, _ in answer.get("replies", {}).values()]
    entries = logged("b")
    said = [answer for answer in answers if "replies" not in answer]
    assert json.dumps([entry["content"] for entry in entries if "content" in entry]) == json.dumps(said)
    sizes = [{kind: about["bytes"] for kind, about in e["kinds"].items()} for e in entries if "kinds" in e]
    assert sizes == list(map(bytes_by_kind, sent))
    trained = [e for e in entries if e.get("exchange") == "train"]
    assert [(e["round"], e["client"], e["samples"]) for e in trained] == [(1, "client 1", 8), (2, "client 1", 8)]
    assert trained[0]["kinds"]["update"]["shapes"] == [list(p.shape) for p in run.model.parameters()]

    found = inspect("b", capsys)
    (only,) = found["runs"]
    assert (found["messages"], found["bytes"]) == (len(entries), sum(entry["bytes"] for entry in entries))
    train = {"messages": 2, "bytes": 2 * trained[0]["bytes"], "fewest_samples": 8}
    assert only["sent"]["train"] == train | {"protection": ["secure_sum", "minimum_count"]}
    assert (only["sent"]["test"]["fewest_samples"], only["sent"]["test"]["protection"]) == (16, ["minimum_count"])

    real()
    assert len(inspect("b/audit.jsonl", capsys)["runs"]) == 2 and inspect(Path("b", only["run"]), capsys) == found
    assert main(["inspect", "b"]) == 0
    assert "8 samples or more; secure_sum, minimum_count" in capsys.readouterr().out


def test_a_line_that_a_kill_has_cut_short_costs_no_other(capsys):
    log, path = AuditLog(Path("runs/site-a")), Path("runs/site-a/audit.jsonl")
    log.note("one", {"offer": {}})
    path.write_bytes(path.read_bytes() + path.read_bytes()[:40])
    log.note("one", {"refused": "No."})
    log.repeat()
    found = inspect("runs", capsys)
    assert (found["messages"], found["unreadable_lines"], found["runs"][0]["refusals"]) == (3, 1, ["No."] * 2)
    path.write_text('{"format_version": 2}\n')
    assert main(["inspect", "runs"]) == 2 and "Upgrade fedcv" in capsys.readouterr().err


def let_out(metric, *inputs):
    """The report that may leave, the score that the server makes of it, and whether something was withheld."""
    model = LightningModule()
    model.metric = metric
    recorder = Recorder(model)
    metric.update(*inputs)
    recorder.log("score", metric)
    report, withheld = without_few(model, recorder.tensors(), len(inputs[0]), 5)
    return report, merge_scores(model, [report]).get("score"), withheld


LABELS = torch.tensor([0] * 5 + [1] * 6 + [2])
GUESSES = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 2, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: MulticlassRecall(3),
        lambda: MulticlassF1Score(3),
        lambda: MulticlassCohenKappa(3),
        lambda: ClusterAccuracy(3, 3),
    ],
)
def test_a_rare_class_leaves_no_trace_in_a_metric_of_its_own(make):
    report, score, withheld = let_out(make(), GUESSES, LABELS)
    without, exact, nothing = let_out(make(), GUESSES[:-1], LABELS[:-1])
    assert withheld and not nothing
    assert score == exact == pytest.approx(float(make()(GUESSES[:-1], LABELS[:-1])))
    assert all(report[key].equal(without[key] + ('"tn"' in key)) for key in without)  # it is a negative of every class


def test_a_score_over_all_classes_at_once_keeps_every_sample_and_shows_no_class():
    logits, top2 = torch.eye(3)[GUESSES] + torch.tensor([0.2, 0.1, 0]), MulticlassAccuracy(3, top_k=2, average="micro")
    report, score, withheld = let_out(top2, logits, LABELS)
    assert not withheld and score == pytest.approx(11 / 12) and not any(state[1:].any() for state in report.values())


def test_scores_that_could_describe_a_few_samples_stay():
    values = torch.linspace(0, 1, 12)
    assert let_out(MeanSquaredError(), values, values + 1)[1:] == (pytest.approx(1), False)
    for metric, *inputs in (
        (MeanSquaredError(), values[:4], values[:4]),
        (MaxMetric(), values),
        (BinaryRecall(), values, LABELS // 2),
        (BinaryAUROC(thresholds=4), values, LABELS % 2),
        (ClusterAccuracy(3, 3), GUESSES[:6], torch.arange(6) % 3),
    ):
        assert let_out(metric, *inputs) == ({}, None, True)
    plain = {'["all"]': torch.tensor([3.0, 12]), '["rare"]': torch.tensor([1.0, 2])}
    assert list(without_few(LightningModule(), plain, 12, 5)[0]) == ['["all"]']
