import json
import logging
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from fedcv import FedCVError, load_model
from fedcv.cli import main
from fedcv.video import ImageEncoder, VideoEncoder, VideoVAE, ZoomEncoder
from fedcv.video.data.synthetic import write_video
from fedcv.video.io.decode import read_frames
from fedcv.video.io.manifest import Clip
from tests.video import trees

pytestmark = pytest.mark.slow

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


def test_only_weights_that_are_lacking_or_do_not_fit_are_named(caplog, monkeypatch):
    trees.image_model("vit", "model")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    weights = {k: v.clone() for k, v in load_file("model/model.safetensors").items() if "pooler" not in k}

    def load(tensors):
        save_file(tensors, "model/model.safetensors")
        ImageEncoder("model", **SHAPE).whole()

    load(weights | {"classifier.weight": torch.ones(2, 2)})
    assert not caplog.text
    load({key: value for key, value in weights.items() if key != "layernorm.bias"})
    assert "no weights for layernorm.bias, so those are random" in caplog.text
    with pytest.raises(FedCVError, match=r"layernorm\.bias do not have the shapes"):
        load(weights | {"layernorm.bias": torch.ones(3)})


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


def test_a_resnet_gives_the_same_stage_without_the_later_ones():
    stage = trees.image_model("resnet", "model")((CLIPS[0].permute(0, 3, 1, 2) / 255 - 0.4) / 0.2, True).hidden_states[
        1
    ]
    torch.testing.assert_close(ImageEncoder("model", (1,), **SHAPE).encode(CLIPS)[0], stage.mean((2, 3)))


@pytest.mark.parametrize(("kind", "centre"), [("xclip", 1), ("vjepa2", 0.8)])
def test_a_video_model_gets_its_own_preprocessing(kind, centre):
    model, clips = trees.video_model(kind, "model"), CLIPS[:, :4, :16]
    pixels = ((clips / 255 - 0.4) / 0.2).permute(0, 1, 4, 2, 3)
    if kind == "xclip":
        expected = torch.stack([model.vision_model(clip).pooler_output for clip in pixels])
    else:
        expected = model.get_vision_features(pixels).view(2, 2, 4, 24).mean(2)
    encoder = VideoEncoder("model", 4, (16, 16), device="cpu")
    torch.testing.assert_close(encoder.encode(clips), expected)
    still = torch.nn.functional.pad(torch.full((1, 4, 32, 32, 3), 200, dtype=torch.uint8), (0, 0, 16, 16))
    zoom = ZoomEncoder("model", 4, (32, 64), device="cpu")
    torch.testing.assert_close(zoom.encode(still), encoder.encode(still[:, :, :16, 24:40]), atol=1e-4, rtol=0)
    assert encoder.centre_crop() == centre and VideoEncoder("model", stretch=True).centre_crop() is None
    for frames, size, cause in ((3, (16, 16), "frames, not 3"), (4, (32, 16), "the size")):
        with pytest.raises(FedCVError, match=cause):
            VideoEncoder("model", frames, size).encode(clips)


@pytest.mark.parametrize("name", ["wide.png", "wide.mp4"])
def test_a_centre_crop_keeps_the_aspect_ratio(name):
    ramp = np.arange(0, 256, 2, dtype=np.uint8)[None, :, None].repeat(64, 0).repeat(3, 2)
    Image.fromarray(ramp).save(name) if name.endswith("png") else write_video(Path(name), np.stack([ramp] * 3))
    for centre, first, last in ((None, 7, 247), (1.0, 67, 187), (0.5, 97, 157)):
        frame = read_frames(Clip(Path(name), "", ""), 1, (16, 16), centre)[0]
        assert frame[8, [0, -1], 1].tolist() == pytest.approx([first, last], abs=4)


def test_joined_encoders_train_and_predict():
    trees.video_model("xclip", "model")
    parts = [
        {"class_path": "fedcv.video.FlowEncoder", "init_args": {"tokens": 4, "grid": [2, 2], "size": [16, 16]}},
        {"class_path": "fedcv.video.VideoEncoder", "init_args": {"name": "model", "frames": 4, "size": [16, 16]}},
    ]
    fit = f"fit --config=clips --config=model/flow_xclip --config=method/ridge --data.path={trees.mcad()}".split()
    assert main([*fit, f"--data.encoder.parts={json.dumps(parts)}", "--model.mirror=true"]) == 0
    model = load_model("runs/1")
    assert model.description["parts"] == [20, 24] and model.description["mirror_order"][20:] == list(range(20, 44))
    columns = model.predict("mcad/ID0001")
    assert all(label in path for path, label in zip(columns["path"], columns["label"], strict=True))
    parts[0]["init_args"]["tokens"] = 3
    assert main([*fit, f"--data.encoder.parts={json.dumps(parts)}"]) == 2


@pytest.mark.parametrize("kind", ["mobilevit", "vit_mae", "clip"])
def test_an_image_model_gets_its_own_colours_repeatably(kind):
    import transformers

    clips = CLIPS[:1, :2].repeat(1, 1, 1, 2, 1)
    if kind == "clip":  # as CLIPProcessor saves it
        trees.image_model(kind, "model")
        expected = ImageEncoder("model", size=(32, 32)).encode(clips)
        Path("model/processor_config.json").write_text(
            f'{{"image_processor": {Path("model/preprocessor_config.json").read_text()}}}'
        )
        Path("model/preprocessor_config.json").unlink()
    else:
        small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
        narrow = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3}
        config = transformers.AutoConfig.for_model(kind, **small if kind == "vit_mae" else narrow)
        (model := transformers.AutoModel.from_config(config).eval()).save_pretrained("model")
        processor = (
            transformers.ViTImageProcessorPil if kind == "vit_mae" else transformers.MobileViTImageProcessorPil
        )()
        processor.save_pretrained("model")
        pixels = processor(list(clips[0].numpy()), do_resize=False, do_center_crop=False, return_tensors="pt")[
            "pixel_values"
        ]
        model.config.mask_ratio = 0.0
        state = model(pixels).last_hidden_state
        expected = (state[:, 1:].mean(1) if kind == "vit_mae" else state.mean((2, 3)))[None]
    encoder = ImageEncoder("model", size=(32, 32))
    torch.testing.assert_close(encoder.encode(clips), expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))
    assert torch.equal(encoder.encode(clips), encoder.encode(clips))
    assert encoder.differs_from_first_release() == (kind != "clip")
