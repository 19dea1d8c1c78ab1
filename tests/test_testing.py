"""check_callback must catch each kind of fault, and blame nothing else."""

import pytest
import torch

from fedcv import Callback
from fedcv.testing import check_callback
from fedcv.testing.toy import ToyData, ToyModel
from tests.helpers import shallow

BOARD = {}


def scale(update, factor):
    for name in update:
        update[name] = update[name] * factor


class Unsaved(Callback):
    def setup(self, model):
        self.factor = 1.0

    def on_server_update(self, server, update):
        self.factor *= 0.9
        scale(update, self.factor)


class Saved(Unsaved):
    saved = ("factor",)


class CountsVisits(Callback):
    visits = 0

    def on_train_end(self, client):
        self.visits += 1
        scale(client.update, 1 / self.visits)


class RemembersOnSelf(Callback):
    def setup(self, model):
        self.seen = set()

    def on_train_end(self, client):
        scale(client.update, 0.5 if client.id in self.seen else 1)
        self.seen.add(client.id)


class ReadsTheServer(Callback):
    factor = 1.0

    def on_round_start(self, server):
        self.factor = 1 / server.round

    def on_train_end(self, client):
        scale(client.update, self.factor)


class NeedsTheServer(Callback):
    def on_round_start(self, server):
        self.note = 1

    def on_train_end(self, client):
        scale(client.update, self.note)


class UsesAGlobal(Callback):
    def on_round_start(self, server):
        BOARD["factor"] = 1 / server.round

    def on_train_end(self, client):
        scale(client.update, BOARD["factor"])


class UsesItsClass(ReadsTheServer):
    def on_round_start(self, server):
        type(self).factor = 1 / server.round


class Unseeded(Callback):
    def on_train_end(self, client):
        scale(client.update, torch.Generator().seed() % 1000 / 1000)


class Noisy(Callback):
    def setup(self, model):
        self.layer = model.head

    def on_train_end(self, client):
        scale(client.update, torch.rand(()) * self.layer.bias.detach().abs().max())

    def on_server_update(self, server, update):
        scale(update, torch.rand(()))


class Misshapen(Callback):
    def on_train_end(self, client):
        if client.id == 1:
            client.update["head.bias"] = client.update["head.bias"][1:]


class AddsToScores(Callback):
    def on_send(self, client, reply):
        if client.exchange == "test" and client.id == 1:
            reply["more"] = {"x": torch.ones(1)}


def check(callback):
    check_callback(callback, model=shallow(ToyModel()), datamodule=ToyData((4, 6, 8)), rounds=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty", "verdict"),
    [
        (Unsaved, r"check_callback:\n- It does not resume exactly[^\n]*$"),
        (CountsVisits, "depends on the order of clients"),
        (RemembersOnSelf, "remembers outside client.state"),
        (ReadsTheServer, r"check_callback:\n- One half reads what the other stores[^\n]*$"),
        (NeedsTheServer, "only if its halves are one object"),
        (UsesAGlobal, "keeps state in BOARD"),
        (UsesItsClass, "keeps state in UsesItsClass.factor"),
        (Unseeded, "does not repeat"),
        (Misshapen, "drops replies, the last because update head.bias has shape"),
        (AddsToScores, "drops replies, the last because more holds x"),
    ],
)
def test_faults_are_caught(faulty, verdict):
    with pytest.raises(AssertionError, match=verdict):
        check(faulty())


@pytest.mark.parametrize("sound", [Saved, Noisy])
def test_sound_callbacks_pass_and_are_left_unchanged(sound):
    check(callback := sound())
    assert not vars(callback)


def test_an_ordinary_bug_keeps_its_own_error():
    class Broken(Callback):
        def on_gradients(self, client):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        check(Broken())
