import math

import pytest
import safetensors.torch
import torch

import fedcv
from callbacks import SLA, CVAlign, Quantize, Scaffold, VSNorm
from fedcv import FedCVError
from tests.helpers import Quadratic, Quadratics, fit


def serialised_payload(message):
    flat = {f"{kind}/{name}": tensor.clone() for kind, tensors in message.items() for name, tensor in tensors.items()}
    blob = safetensors.torch.save(flat)
    return len(blob) - 8 - int.from_bytes(blob[:8], "little")


@pytest.mark.parametrize("callbacks", [[], [VSNorm(), CVAlign(), SLA(), Scaffold(), Quantize(4)]])
def test_reported_bytes_equal_the_serialised_payloads(callbacks):
    run = fit(callbacks=callbacks, rounds=3, participation=0.6)
    sizes = {True: 0, False: 0}
    for sent in run.sent:
        sizes[sent.exchange == "test"] += serialised_payload(sent.message) + serialised_payload(sent.reply)
    assert run.summary["bytes_per_client"] == sizes[False] / 5
    assert sum(run.summary["bytes_by_kind"].values()) == pytest.approx(sizes[False] / 5)
    assert run.summary["scoring_bytes"] == sizes[True]


def test_fedavg_traffic_by_hand():
    summary = fit(Quadratic([0.0] * 100), Quadratics(torch.ones(4, 100)), rounds=3).summary
    assert summary["bytes_by_kind"] == {"down/weights": 600, "up/update": 600, "up/scores": 24, "up/roster": 8}


class Counter(fedcv.Callback):
    def on_train_end(self, client):
        client.state["visits"].setdefault("count", torch.zeros(())).add_(1)


FAULTS = {
    "is not finite": lambda reply: reply["update"]["w"].fill_(math.nan),
    "w is not finite": lambda reply: reply["update"]["w"][1:].fill_(-math.inf),
    r"has shape (1,), not (2,)": lambda reply: reply["update"].update(w=torch.zeros(1)),
    "has type torch.int64": lambda reply: reply["update"].update(w=torch.zeros(2, dtype=torch.long)),
    "update lacks w": lambda reply: reply["update"].clear(),
    "does not expect": lambda reply: reply.update(gift={"x": torch.zeros(1)}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_reply_reaches_neither_the_model_nor_the_clients_state(fault, caplog):
    def tamper(sent):
        if (sent.site, sent.round) == (1, 2):
            FAULTS[fault](sent.reply)

    run = fit(Quadratic((0, 0), lr=1), Quadratics([[2, 2], [6, 6]]), callbacks=[Counter()], tamper=tamper)
    assert run.model.w.tolist() == [2, 2]
    assert [run.state(i)["visits"]["count"] for i in (0, 1)] == [2, 1]
    assert [row["replies"] for row in run.history] == [2, 1]
    assert "client 1" in caplog.text and fault in caplog.text


def test_a_round_without_replies_changes_nothing():
    run = fit(Quadratic(lr=0.5), Quadratics([4]), rounds=3, tamper=lambda sent: sent.round != 2)
    assert run.model.w.item() == 3


@pytest.mark.parametrize("rounds", [2, 100])
def test_a_diverged_run_stops_and_says_so(rounds):
    model = Quadratic((1.0,))
    with pytest.raises(FedCVError, match=rf"usable update for {min(rounds, 5)} rounds.*not finite"):
        fit(model, Quadratics([math.nan]), rounds=rounds)
    assert model.w.item() == 1


def test_a_non_finite_server_step_is_not_applied():
    class Explodes(fedcv.Callback):
        def on_server_update(self, server, update):
            update["w"] /= 0

    model = Quadratic((1.0,))
    with pytest.raises(FedCVError, match="step was not applied"):
        fit(model, Quadratics([3]), callbacks=[Explodes()])
    assert model.w.item() == 1


def test_a_round_can_hold_several_exchanges():
    class Census(fedcv.Callback):
        def on_round_start(self, server):
            ask = {"factor": {"value": torch.tensor(2.0)}}
            replies = server.exchange("census", {"answer": {"value": torch.zeros(())}}, send=ask, with_weights=True)
            for client_id, reply in list(replies):
                server.send("echo", reply["answer"], to=client_id)

        def on_request(self, client):
            client.send("answer", {"value": client.received["factor"]["value"] * client.id + client.model.w[0]})

    run = fit(Quadratic((5.0,)), Quadratics([1, 1]), rounds=1, callbacks=[Census()])
    assert [sent.exchange for sent in run.sent] == ["join"] * 2 + ["census"] * 2 + ["train"] * 2
    assert [sent.message["echo"]["value"].item() for sent in run.trained()] == [5, 7]
    assert run.summary["bytes_by_kind"]["up/answer"] == 2


def test_a_client_cannot_alter_what_the_server_or_the_next_client_holds():
    class Vandal(fedcv.Callback):
        def on_round_start(self, server):
            self.value = torch.ones(1)
            server.send("note", {"value": self.value})

        def on_train_start(self, client):
            assert not hasattr(self, "value")
            assert client.received["note"]["value"] == 1
            client.received["note"]["value"].zero_()

    vandal = Vandal()
    fit(Quadratic(), Quadratics([1, 1]), callbacks=[vandal], wire="fp32")
    assert vandal.value == 1


class Gate(fedcv.Callback):
    def __init__(self, rounds):
        self.rounds = rounds

    def on_round_start(self, server):
        server.withhold(["w"] if server.round in self.rounds else [])


def test_a_withheld_tensor_trains_on_and_its_whole_change_is_sent_later():
    run = fit(Quadratic(lr=0.5), Quadratics([8]), rounds=3, callbacks=[Gate({1, 2})])
    assert [("w" in s.message["weights"], "w" in s.reply["update"]) for s in run.trained()] == [
        (True, False),
        (False, False),
        (False, True),
    ]
    assert run.model.w.item() == 7


def test_a_client_that_missed_a_synchronisation_catches_up():
    def tamper(sent):
        return (sent.site, sent.round) != (1, 2)

    run = fit(Quadratic(lr=0.5), Quadratics([8, 0]), rounds=4, callbacks=[Gate({1, 3, 4})], tamper=tamper)
    assert [sent.message["weights"]["w"].item() for sent in run.trained(3)] == [6, 6]
    assert [sent.message["weights"] for sent in run.trained(4)] == [{}, {}]
