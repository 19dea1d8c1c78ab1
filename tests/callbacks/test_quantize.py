import math

import pytest
import torch

import fedcv
from callbacks import SLA, Quantize, VSNorm
from tests.helpers import Quadratic, Quadratics, fit, unreliable


class One:
    """Packs a tensor between two others, which must not affect it."""

    def __init__(self, bits):
        self.packing, self.other = Quantize(bits).packing, torch.full((5,), 1e6)

    def pack(self, values):
        return self.packing.pack({"a": self.other, "x": values, "b": self.other})["x"]

    def unpack(self, packed, shape):
        like = {"a": self.other, "x": torch.empty(shape)}
        return self.packing.unpack({"a": self.pack(self.other), "x": packed}, like)["x"]


def test_four_bit_packing_by_hand():
    # The scale is 3.5 / 7 = 0.5, which is 0x3F00 in BF16. The levels 7, −2 and 1 are stored as 14, 5 and 8.
    packed = One(4).pack(torch.tensor([3.5, -1.0, 0.6]))
    assert packed.tolist() == [0x00, 0x3F, 0x5E, 0x08]
    assert One(4).unpack(packed, torch.Size([3])).tolist() == [3.5, -1.0, 0.5]


def test_one_and_two_bit_packing_by_hand():
    # One bit keeps the signs, at the mean size 2. The codes 1, 0, 1 fill a byte from its low end.
    packed = One(1).pack(torch.tensor([3.0, -2.0, 1.0]))
    assert packed[2:].tolist() == [0b101] and One(1).unpack(packed, torch.Size([3])).tolist() == [2, -2, 2]
    # The root mean square is 2.35, so the multiples are 1½, −½, ½ and −1½, and the best scale is 10.5 / 5.
    packed = One(2).pack(torch.tensor([4.0, -0.5, 1.0, -2.5]))
    assert packed[2:].tolist() == [0b00_10_01_11]
    assert One(2).unpack(packed, torch.Size([4])).tolist() == pytest.approx([3.15, -1.05, 1.05, -3.15], rel=0.01)


@pytest.mark.parametrize("bits", [1, 2])
@pytest.mark.parametrize("shape", [(), (0,), (127,), (3, 43)])
def test_few_bits_always_leave_less_than_they_were_given(bits, shape):
    codec, values = One(bits), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for given in (values, values**7, values * (values > 1), 0 * values):
        packed = codec.pack(given)
        assert packed.nbytes == math.ceil(given.numel() * bits / 8) + 2 * math.ceil(given.numel() / 128)
        assert (codec.unpack(packed, given.shape) - given).norm() <= 0.999 * given.norm()
    assert not values.numel() or codec.unpack(codec.pack(values * math.inf), values.shape).isfinite().sum() == 0


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (127,), (3, 43), (16, 32)])
def test_packed_size_and_error(bits, shape):
    codec, values = One(bits), 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = codec.pack(values)
    assert packed.nbytes == math.ceil(values.numel() * bits / 8) + 2 * math.ceil(values.numel() / 128)
    step = max(values.abs().flatten().tolist(), default=0) / (2 ** (bits - 1) - 1)
    assert ((codec.unpack(packed, values.shape) - values).abs() <= 0.51 * step).all()
    assert not codec.unpack(codec.pack(values * 0), values.shape).any()


@pytest.mark.parametrize(("bits", "size"), [(8, 1024 + 16), (4, 512 + 16)])
def test_both_directions_are_metered_at_the_packed_size(bits, size):
    run = fit(Quadratic([0.0] * 1024), Quadratics(torch.ones(2, 1024)), rounds=3, callbacks=[Quantize(bits)])
    traffic = run.summary["bytes_by_kind"]
    assert (traffic["down/weights"], traffic["down/weight_steps"], traffic["up/update"]) == (2048, 2 * size, 3 * size)


def test_error_feedback_delivers_changes_far_below_one_level():
    class Drift(Quadratic):
        def training_step(self, batch, batch_idx):
            return -(self.w * batch[1][0]).sum()

    # One level is 1/7 of the larger change, so without feedback the smaller would always round to 0.
    run = fit(Drift((0, 0), lr=1), Quadratics([[1, 0.02]]), rounds=50, callbacks=[Quantize(4)], wire="fp32")
    assert (run.model.w + run.state(0)["quantize_residual"]["w"]).tolist() == pytest.approx([50, 1], abs=1e-4)
    assert run.model.w[1].item() == pytest.approx(1, abs=0.08)
    assert run.state(0)["quantize_model"]["w"][1].item() == pytest.approx(0.98, abs=0.16)


@pytest.mark.parametrize("others", [[], [VSNorm(), SLA(staleness=1)]])
def test_clients_that_sat_out_or_were_dropped_start_from_the_servers_copy(others):
    codec = Quantize(4)

    class Compare(fedcv.Callback):
        def on_train_start(self, client):
            assert client.global_weights.keys() >= codec.reference.keys()
            for name, reference in codec.reference.items():
                assert torch.equal(client.global_weights[name], reference.float())

    run = fit(rounds=14, participation=0.5, callbacks=[codec, Compare(), *others], tamper=unreliable)
    missed = {len(sent.message["weight_steps"].get("head.weight", ())) for sent in run.trained()}
    assert missed == {0, 1, 2, 3}


def test_a_non_finite_update_stays_non_finite_and_is_dropped():
    run = fit(Quadratic(lr=1), Quadratics([3.5, math.nan, math.inf]), rounds=1, callbacks=[Quantize(4)])
    assert (run.history[0]["replies"], run.model.w.item()) == (1, 3.5)


def test_a_wrongly_packed_update_is_dropped(caplog):
    def tamper(sent):
        if sent.site:
            sent.reply["update"]["w"] = sent.reply["update"]["w"][:-1]

    assert fit(Quadratic(), Quadratics([1, 1]), callbacks=[Quantize()], tamper=tamper).history[0]["replies"] == 1
    assert "not packed in 8 bits" in caplog.text
