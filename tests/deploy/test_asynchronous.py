"""FedBuff on real sites, of which one is slow, gone, or restarted."""

import pytest

from callbacks import FedBuff
from fedcv import SitePolicy
from fedcv.deploy.dispatcher import Dispatcher
from fedcv.deploy.envelope import seal, unseal
from fedcv.testing.toy import ToyData, ToyModel
from tests.deploy import test_protocol
from tests.deploy.test_protocol import OPTIONS, Wires, deploy, training
from tests.helpers import assert_same_weights, fit, shallow

SIZES = (6, 8, 8, 6)


class Part(ToyData):
    def __init__(self, *numbers):
        super().__init__(SIZES)
        self._numbers = numbers

    def sites(self):
        return [site for number, site in enumerate(super().sites()) if number in self._numbers]


def run(buffer, **options):
    sites = {"a": Part(0, 1), "b": Part(2), "c": Part(3), "d": Part(4)}
    return deploy(lambda: shallow(ToyModel()), sites, lambda: {"callbacks": [FedBuff(buffer)]}, **options)


def column(trainer, name):
    return [row.get(name) for row in trainer.history]


@pytest.mark.slow
def test_the_others_do_not_wait_for_a_slow_site_under_the_default_policy(monkeypatch):
    class Slow(Wires):
        """Site c's first training lasts until the others have trained in round 3."""

        def collect(self):
            released = any(request.get("call") == ["train", 3] for _, request, _ in self.log)
            slow = "c" in self._posted and unseal(self._posted["c"]).get("call") == ["train", 1] and not released
            waiting = {"c": self._posted.pop("c")} if slow else {}
            answers = super().collect()
            self._posted |= waiting
            return answers

    monkeypatch.setattr(test_protocol, "Wires", Slow)
    monkeypatch.setattr(test_protocol, "Dispatcher", lambda wires, _, quorum: Dispatcher(wires, 600, quorum))
    done = run(2, policy=SitePolicy(), rounds=4)
    assert done.summary["protection"] == ["secure_sum", "minimum_count"] and "absent" not in done.summary["remarks"]
    # Site a's two clients would fill the buffer, but the secure sum takes a second site.
    assert done.summary["lineage"][-1]["sites"] == {"a": [1, 2, 3, 4], "b": [1, 2, 3], "c": [4]}
    assert column(done, "staleness") == [0, 0, 0, 1]
    assert all(column(done, "unseen/top1")) and [score is None for score in column(done, "seen/top1")[:2]] == [True] * 2
    assert len(done.summary["by_client"]["seen/top1"]["clients"]) == 4


@pytest.mark.slow
def test_a_full_buffer_is_fedavg_through_restarts_of_a_site_and_the_server():
    restarts = []

    def fault(site, request, answer):
        if site == "b" and training(request, 1) and not restarts:
            restarts.append(site)
            return seal({"unprepared": True})
        if site == "c" and request["call"] == ["collect", 2]:
            raise KeyboardInterrupt
        return None

    with pytest.raises(KeyboardInterrupt):
        run(4, fault=fault, rounds=2, run_dir="run")
    resumed = run(4, rounds=2, run_dir="run", ckpt_path="last")
    assert restarts and column(resumed, "replies") == [4, 4]
    assert_same_weights(resumed.model, fit(shallow(ToyModel()), ToyData(SIZES), **OPTIONS | {"rounds": 2}).model)


def test_a_site_that_never_finishes_is_named_and_left_behind():
    done = run(4, fault=lambda site, request, _: False if site == "c" and training(request, 1) else None, rounds=1)
    assert column(done, "replies") == [3] and done.summary["remarks"]["absent"] == "c missed round 1"
