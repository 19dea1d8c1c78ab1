import math

import pytest
import torch

import fedcv
from callbacks import SLA, Quantize, VSNorm
from tests.helpers import Quadratic, Quadratics, fit, unreliable


def test_four_bit_packing_by_hand():
    # The scale is 3.5 / 7 = 0.5, which is 0x3F00 in BF16. The levels 7, −2 and 1 are stored as 14, 5 and 8.
    packed = Quantize(4).pack(torch.tensor([3.5, -1.0, 0.6]))
    assert packed.tolist() == [0x00, 0x3F, 0x5E, 0x08]
    assert Quantize(4).unpack(packed, torch.Size([3])).tolist() == [3.5, -1.0, 0.5]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (127,), (3, 43), (16, 32)])
def test_packed_size_and_error(bits, shape):
    codec, values = Quantize(bits), 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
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
