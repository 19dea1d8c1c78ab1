"""Generated data sets in the published layouts, and tiny untrained encoders of the real classes."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import scipy.io
import torch
from PIL import Image

from fedcv.video.data.synthetic import write_video

_rng = np.random.default_rng(0)


def picture(who, height=16, width=16):
    """Four stripes whose colours tell people or actions apart."""
    stripes = np.random.default_rng(who + 1).integers(30, 226, (4, 1, 3)).repeat(height // 4, 0).repeat(width, 1)
    return (stripes + _rng.integers(-25, 26, stripes.shape)).astype(np.uint8)


def save(path, who):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(who)).save(path)


def film(path, who):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_video(Path(path), np.stack([picture(who) for _ in range(6)]))


def mars(root="mars"):
    """People 1 to 4 train. 11 to 13 are tested, beside junk and a distractor. Their first tracklets are queries."""
    Path(root, "info").mkdir(parents=True)
    queries = []
    for split, people in (("train", (1, 2, 3, 4)), ("test", (-1, 0, 11, 12, 13))):
        names, tracks = [], []
        for person, (track, camera) in product(people, enumerate((1, 1, 2, 2, 5, 6), 1)):
            folder = "00-1" if person < 0 else f"{person:04d}"
            frames = [f"{folder}C{camera}T{track:04d}F{frame:03d}.jpg" for frame in (1, 2)]
            for name in frames:
                save(f"{root}/bbox_{split}/{folder}/{name}", person)
            tracks.append([len(names) + 1, len(names) + 2, person, camera])
            names += frames
            queries += [len(tracks)] * (person > 10 and track in (1, 5, 6))
        Path(root, f"info/{split}_name.txt").write_text("\r\n".join(names))
        scipy.io.savemat(f"{root}/info/tracks_{split}_info.mat", {f"track_{split}_info": tracks})
    scipy.io.savemat(f"{root}/info/query_IDX.mat", {"query_IDX": queries})
    return root


def mcad(root="mcad"):
    """Videos for the fixed cameras, and folders of frames for the others."""
    for subject, camera, action in product((1, 2, 3), ("Cam04", "Cam05", "PTZ04", "PTZ06"), (1, 2)):
        name = f"{root}/ID{subject:04d}/ID{subject:04d}_D_{camera}_A{action:02d}_S01"
        if camera.startswith("Cam"):
            film(f"{name}.mp4", action)
        else:
            for frame in (1, 2):
                save(f"{name}/frame{frame:06d}.jpg", action)
    return root


def vae(kind, folder):
    import diffusers

    torch.manual_seed(0)
    if kind == "wan":
        sizes = {"base_dim": 4, "z_dim": 2, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
        model = diffusers.AutoencoderKLWan(**sizes, latents_mean=[0.5, -1.0], latents_std=[2.0, 4.0])
    else:
        sizes = {"block_out_channels": (4,) * 4, "latent_channels": 2, "layers_per_block": 1, "norm_num_groups": 2}
        model = diffusers.AutoencoderKLCogVideoX(**sizes, scaling_factor=0.7)
    model.save_pretrained(folder)
    return model.eval()


def video_model(kind, folder):
    import transformers

    torch.manual_seed(0)
    small = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    mean = {"image_mean": [0.4] * 3, "image_std": [0.2] * 3}
    if kind == "xclip":
        vision = small | {"image_size": 16, "num_frames": 4, "intermediate_size": 8, "mit_hidden_size": 8}
        text = {"hidden_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
        options = {"vision_config": vision, "text_config": text, "projection_dim": 8, "prompt_layers": 1}
        name, processor = "preprocessor_config.json", {"size": 16}
    else:
        options = small | {"crop_size": 16, "pred_hidden_size": 24, "pred_num_hidden_layers": 1}
        name, processor = "video_preprocessor_config.json", {"size": {"shortest_edge": 20}}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    model.save_pretrained(folder)
    Path(folder, name).write_text(json.dumps(mean | processor))
    return model.eval()


def image_model(kind, folder):
    import transformers

    torch.manual_seed(0)
    vit = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    options = {
        "dinov2": vit,
        "dinov2_with_registers": vit,
        "vit": vit | {"intermediate_size": 8},
        "clip": {"vision_config": vit, "text_config": {"hidden_size": 8, "num_hidden_layers": 1, "vocab_size": 9}},
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]},
        "swin": {"embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2, "patch_size": 2},
    }[kind]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.2] * 3}))
    return model.eval()
