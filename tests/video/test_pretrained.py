import sys
from pathlib import Path

import pytest
import torch

from fedcv import FedCVError
from fedcv.video import ImageEncoder, VideoVAE
from tests.video import trees

CLIPS = torch.randint(256, (2, 5, 32, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
SHAPE = {"frames": 5, "size": (32, 16), "device": "cpu"}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("kind", "folder"), [("wan", "model/vae"), ("cogvideox", "model")])
def test_a_vae_is_scaled_as_its_pipeline_does(kind, folder):
    raw = trees.vae(kind, folder).encode(CLIPS.permute(0, 4, 1, 2, 3) / 255 * 2 - 1).latent_dist.mean
    expected = torch.stack([(raw[:, 0] - 0.5) / 2, (raw[:, 1] + 1) / 4], 1) if kind == "wan" else 0.7 * raw
    assert expected.shape == (2, 2, 2, 4, 2)
    torch.testing.assert_close(VideoVAE("model", grid=None, **SHAPE).encode(CLIPS), expected.transpose(1, 2).flatten(2))
    torch.testing.assert_close(VideoVAE("model", grid=(1, 1), **SHAPE).encode(CLIPS), expected.mean((3, 4)).mT)
    for options, cause in (({"frames": 8}, "multiple of 4"), ({"size": (20, 16)}, "multiples of 8")):
        with pytest.raises(FedCVError, match=cause):
            VideoVAE("model", **SHAPE | options).encode(CLIPS)


def test_layers_and_pooling():
    model = trees.image_model("dinov2", "model")
    output = model(((CLIPS[0] / 255 - 0.4) / 0.2).permute(0, 3, 1, 2), output_hidden_states=True)
    halves = output.hidden_states[1][:, 1:].unflatten(1, (2, 16)).mean(2)  # 8 rows of 4 patches
    torch.testing.assert_close(ImageEncoder("model", (1,), (2, 1), **SHAPE).encode(CLIPS)[0], halves.mT.flatten(1))
    joined = ImageEncoder("model", (0, -1), "cls", **SHAPE).encode(CLIPS)[0]
    torch.testing.assert_close(joined, torch.cat([output.hidden_states[0][:, 0], output.pooler_output], 1))
    repeated = ImageEncoder("model", (0, -1), "cls", **SHAPE).encode(CLIPS[:, [0, 0, 1, 1, 0]])[0]
    torch.testing.assert_close(repeated, joined[[0, 0, 1, 1, 0]])
    with pytest.raises(FedCVError, match="are 0 to 2"):
        ImageEncoder("model", (3,), **SHAPE).encode(CLIPS)


@pytest.mark.parametrize("kind", ["vit", "dinov2_with_registers", "clip", "resnet", "swin"])
def test_other_families_of_image_model(kind):
    trees.image_model(kind, "model")
    assert ImageEncoder("model", pooling=(2, 1), **SHAPE).encode(CLIPS).shape == (2, 5, 16)


def test_new_weights_in_a_folder_change_the_settings():
    trees.vae("wan", "model")
    before = VideoVAE("model").settings()
    assert before == VideoVAE("model", batch_size=9, device="cpu").settings()
    trees.vae("cogvideox", "model")
    assert before != VideoVAE("model").settings()


def test_models_that_cannot_be_used(monkeypatch):
    torch.save(trees.image_model("vit", "model").state_dict(), "model/pytorch_model.bin")
    with pytest.raises(FedCVError, match="VideoVAE reads AutoencoderKLWan"):
        VideoVAE("model").encode(CLIPS)
    Path("model/model.safetensors").unlink()
    with pytest.raises(FedCVError, match="safetensors weights"):
        ImageEncoder("model").encode(CLIPS)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(FedCVError, match=r"\[encoders\]"):
        VideoVAE("model").encode(CLIPS)
