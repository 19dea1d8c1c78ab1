"""What the action and re-identification clients have in common."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedcv.data.sites import agreed_names
from fedcv.engine.message import Message, Tensors
from fedcv.errors import (
    listing,
    require,
    require_choice,
    require_non_negative,
    require_positive,
    require_rate,
    suggestion,
)
from fedcv.module import ClientModule
from fedcv.storage.client_states import OWN
from fedcv.system.console import say
from fedcv.video.batch_statistics import measure_statistics, merge_statistics, statistics_of
from fedcv.video.camera_norm import CameraNorm, measure, merge
from fedcv.video.encoders.base import Encoder
from fedcv.video.encoders.latents import FEW
from fedcv.video.encoders.pixels import are_pixels
from fedcv.video.io.layouts import read_and_say
from fedcv.video.io.manifest import Clip
from fedcv.video.models.backbone import ImageBackbone, read_pretrained
from fedcv.video.models.transformer import Norm, VideoTransformer, check_architecture
from fedcv.video.serving.footage import Footage, differing_settings, restore_encoder

_CAMERAS, _CLIENTS = "cameras.", "clients."
_ON_LATENTS = ("transformer", "fixed")
_FOR_PIXELS = ("layers", "stripes", "train_from", "last_stride", "shift", "erase", "relight", "both_sides")


class ClipClient(ClientModule):
    """A Transformer on frozen latents, or an image model on pixels. It takes its shapes and classes from the data.

    Args:
        width: The size of a token.
        depth: The number of blocks.
        heads: Attention heads in a block.
        mlp_ratio: The width of a block's MLP, over ``width``.
        dropout: The share of latent values dropped in training.
        norm: The type of the normalisation layers.
        optimizer: AdamW, or SGD.
        lr: The learning rate, before trainer.lr_schedule scales it.
        weight_decay: Weight decay, for linear layers and convolutions.
        momentum: SGD's momentum.
        label_smoothing: The share of each label spread over all classes.
        loss_weights: Weights by term, such as cross_entropy or a callback's cv_align. The default is 1.
        backbone: With fixed there is no Transformer, and only a linear head is learnt, as method/ridge does. Any
            other value is an image model of transformers, by its name or its folder, which trains on Pixels.
        layers: The image model's stages whose outputs are joined. Those after the last are dropped.
        stripes: Pool those outputs in so many horizontal stripes, and not as a whole.
        train_from: The image model's first stage that trains. 0 is its stem, and 1 its first stage or block.
        last_stride: 1 keeps the resolution in the last stage of a ResNet.
        shift: An image model's training clips move by up to this share of their height and width.
        erase: The share of them in which a random rectangle is blanked.
        relight: They are brightened or darkened by up to this share, and tinted a little.
        both_sides: Outside training, an image model averages over a clip and its mirror image.
        backbone_config: The image model's architecture, as a stored model holds it. If it is given, nothing is
            downloaded, and the weights start at random.
    """

    block_patterns: tuple[str, ...] = ("backbone.blocks.*",)
    """For SLA. Beside a wide encoder's layers, the Transformer's blocks would be too small to be found."""

    class_rows: tuple[str, ...] = ()
    """The parameters that have a row for each class."""

    def __init__(
        self,
        width: int = 48,
        depth: int = 12,
        heads: int = 4,
        mlp_ratio: float = 4.0,
        dropout: float = 0.2,
        norm: Norm = "layer",
        optimizer: Literal["adamw", "sgd"] = "adamw",
        lr: float = 2e-3,
        weight_decay: float = 0.05,
        momentum: float = 0.0,
        label_smoothing: float = 0.0,
        loss_weights: dict[str, float] | None = None,
        backbone: str = "transformer",
        layers: list[int] | None = None,
        stripes: int | None = None,
        train_from: int = 0,
        last_stride: int | None = None,
        shift: float = 0.08,
        erase: float = 0.5,
        relight: float = 0.0,
        both_sides: bool = False,
        backbone_config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(loss_weights)
        check_architecture(width, depth, heads, mlp_ratio, dropout, norm)
        require_positive("model", stripes=stripes, last_stride=last_stride)
        require(0 <= erase <= 1, f"model: erase must be from 0 to 1, not {erase}.")
        require_choice("model", "optimizer", optimizer, ("adamw", "sgd"))
        require_non_negative("model", lr=lr, weight_decay=weight_decay)
        require_rate("model", momentum=momentum, label_smoothing=label_smoothing, shift=shift, relight=relight)
        require(optimizer == "sgd" or not momentum, "model.momentum is for model.optimizer sgd.")
        self.save_hyperparameters()
        self.embedding_dim, self.on_pixels, self.calibrates = width, backbone not in _ON_LATENTS, False
        for name in () if self.on_pixels else (*_FOR_PIXELS, "backbone_config"):
            del self.hparams[name]
        self.classes: list[str] = []
        self.cameras: dict[str, Tensors] = {}
        """In a trained model with a camera norm: that of each camera that trained, or has been calibrated."""
        self.inherited_cameras: dict[str, Tensors] = {}
        """The same of the stored model that the run started from."""
        self._encoder: Encoder | None = None

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def encoder(self) -> Encoder:
        """The frozen encoder that the model was trained on. One of your own has to be assigned first."""
        self._encoder = self._encoder or restore_encoder(self.description["encoder"])
        return self._encoder

    @encoder.setter
    def encoder(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def build_backbone(self, data: dict[str, Any], ordered: bool) -> None:
        """Create ``camera_norm``, and any backbone. Unless ``ordered``, a clip is a set of any number of tokens."""
        require("latent_shape" in data, f"{type(self).__name__} needs clips: start from a config such as clips.")
        self.classes, (tokens, dimensions) = list(data["classes"]), data["latent_shape"]
        require(len(self.classes) > 1, f"Training needs at least two labels, and the data has only {self.classes}.")
        self.calibrates = bool(data.get("camera_norm"))
        self.camera_norm = CameraNorm(dimensions) if self.calibrates and not self.on_pixels else nn.Identity()
        self.needs = ("camera calibration",) if self.calibrates else ()
        if self.on_pixels:
            self._build_image_backbone(data["encoder"])
            return
        require(
            "encoder" not in data or not are_pixels(data["encoder"]),
            f"data.encoder is Pixels, which needs an image model, and model.backbone is {self.hparams['backbone']}. "
            "method/ridge and the Transformer need a frozen encoder: leave out model/resnet18.",
        )
        if self.hparams["backbone"] == "fixed":
            return
        shape = {name: self.hparams[name] for name in ("width", "depth", "heads", "mlp_ratio", "dropout", "norm")}
        self.backbone: nn.Module = VideoTransformer(tokens if ordered else None, dimensions, **shape)

    def _build_image_backbone(self, encoder: dict[str, Any]) -> None:
        options, name, weights = self.hparams, self.hparams["backbone"], None
        require(
            are_pixels(encoder),
            f"model.backbone: {name} is not {' or '.join(_ON_LATENTS)}.{suggestion(name, _ON_LATENTS)} An image model "
            "needs footage, and --data.encoder fedcv.video.Pixels, which --config model/resnet18 sets.",
        )
        if options["backbone_config"] is None:
            options["backbone_config"], weights = read_pretrained(name)
        chosen = {key: options[key] for key in _FOR_PIXELS}
        backbone = ImageBackbone(
            options["backbone_config"], encoder["size"], mirror=options.get("mirror", True), **chosen
        )
        if weights is not None:
            backbone.network.load_state_dict({name: weights[name] for name in backbone.network.state_dict()})
        self.backbone, self.embedding_dim = backbone, backbone.width
        self.block_patterns = tuple(f"backbone.{stage}" for stage in backbone.stages)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        matrices = {layer.weight: None for layer in self.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        groups: list[dict[str, Any]] = [
            {"params": list(matrices), "weight_decay": self.hparams["weight_decay"]},
            {"params": [p for p in self.parameters() if p not in matrices], "weight_decay": 0.0},
        ]
        if self.hparams["optimizer"] == "sgd":
            return torch.optim.SGD(groups, lr=self.hparams["lr"], momentum=self.hparams["momentum"], fused=True)
        return torch.optim.AdamW(groups, lr=self.hparams["lr"], fused=True)

    # Starting from a stored model

    def architecture(self) -> tuple[str, ...]:
        if self.on_pixels:
            return ("backbone", "layers", "stripes", "last_stride")
        fixed = self.hparams["backbone"] == "fixed"
        return ("backbone", *(() if fixed else ("width", "depth", "heads", "mlp_ratio", "norm")))

    def check_origin(self, data: dict[str, Any]) -> None:
        now = self.description
        changed = differing_settings(data["encoder"], now["encoder"])
        require(not changed, f"in the encoder's settings, {'; '.join(changed)}")
        then = data["latent_shape"]
        require(then == now["latent_shape"], f"its latents had the shape {then}, and these have {now['latent_shape']}")
        calibrated = bool(data.get("camera_norm"))
        require(
            calibrated == bool(now.get("camera_norm")),
            f"it trained {'with' if calibrated else 'without'} method/calibrate",
        )
        agreed_names({"that model": data["classes"], "this data": self.classes}, "label")

    def inherit(self, tensors: Tensors, data: dict[str, Any]) -> Tensors:
        """A class keeps its rows by name. A camera that had a norm keeps that, and a new one will fit its own."""
        norms = self._camera_norms({} if self.on_pixels else tensors, data)  # a backbone's go with its weights
        kept = {name: tensor for name, tensor in tensors.items() if not name.startswith((_CAMERAS, _CLIENTS))}
        self.inherited_cameras = norms or self.inherited_cameras
        if "camera_norm.mean" in kept:
            kept |= CameraNorm(data["latent_shape"][1]).state_dict(prefix="camera_norm.")
        places = {name: row for row, name in enumerate(data["classes"])}
        for name in kept.keys() & self.class_rows:
            rows = zip(self.classes, self.new_rows(name, kept[name]), strict=True)
            kept[name] = torch.stack([kept[name][places[label]] if label in places else new for label, new in rows])
        return kept

    def new_rows(self, name: str, known: Tensor) -> Tensor:
        """What each class starts with in one of ``class_rows``, if it is new."""
        return self.state_dict()[name].cpu()

    # After training

    def calibrate(
        self, path: str | os.PathLike, camera: str | None = None, skip_unreadable: bool | None = None
    ) -> dict[str, int]:
        """Fit a norm to the unlabelled clips of each camera in ``path``, and return how many clips each had.

        ``camera`` names the camera of all the clips. ``predict`` then uses these norms, and ``save_model`` keeps them.
        """
        require(
            self.calibrates,
            "This model has no per-camera normalisation to fit. Train it with --config method/calibrate.",
        )
        footage = self.read(path, camera, skip_unreadable)
        for name, rows in footage.by_camera.items():
            require(len(rows) > 1, f"Camera {name or 'of these clips'} has one clip, which is too few to calibrate.")
        self.cameras |= {name: self.measure_norm(footage, rows) for name, rows in footage.by_camera.items()}
        return {name: len(rows) for name, rows in footage.by_camera.items()}

    def norm(self) -> Tensors:
        """The live tensors that are a camera's own: a ``CameraNorm``'s, or a backbone's BatchNorm statistics."""
        return statistics_of(self.backbone) if self.on_pixels and self.calibrates else self.camera_norm.state_dict()

    def set_norm(self, norm: Tensors) -> None:
        for name, tensor in self.norm().items():
            tensor.copy_(norm[name])

    def measure_norm(self, footage: Footage, rows: list[int]) -> Tensors:
        if self.on_pixels:
            return measure_statistics(self.backbone, footage.latents(rows))
        return measure(footage.batches(rows))

    def read(
        self,
        source: str | os.PathLike | list[Clip],
        camera: str | None,
        skip_unreadable: bool | None,
        tolerated: float = FEW,
    ) -> Footage:
        clips = source if isinstance(source, list) else read_and_say(Path(source).expanduser(), labelled=False)[1]
        return Footage(
            clips, camera, self.description, self.run_notes, lambda: self.encoder, skip_unreadable, tolerated
        )

    @contextmanager
    def at_camera(self, camera: str, quiet: bool = False) -> Iterator[None]:
        """Inside, the model is in eval mode, and has that camera's norm if there is one."""
        shared, training = {k: v.clone() for k, v in self.norm().items()}, self.training
        camera = camera or self.client.partition(", client ")[0].removeprefix("camera ")
        if shared and camera not in self.cameras and not quiet:
            say(
                f"{f'Camera {camera} is not calibrated' if camera else 'No camera is named'}, so the training cameras' "
                f"joint norm is used. See fedcv calibrate, and --camera. Calibrated: {listing(self.cameras) or 'none'}."
            )
        try:
            self.eval().set_norm(self.cameras.get(camera, shared))
            yield
        finally:
            self.train(training).set_norm(shared)

    @torch.no_grad()
    def apply_to(self, footage: Footage, function: Callable[[Tensor], Tensor]) -> Tensor:
        """``function`` of each clip's latents, in eval mode, and under its camera's norm if there is one."""
        outputs, order = [], []
        for camera, rows in footage.by_camera.items():
            with self.at_camera(camera):
                outputs += [function(batch.to(self.device)).float().cpu() for batch in footage.batches(rows)]
            order += rows
        return torch.cat(outputs)[torch.tensor(order).argsort()]

    def extras(self) -> Tensors:
        return {
            f"{_CAMERAS}{name}.{key}": tensor for name, norm in self.cameras.items() for key, tensor in norm.items()
        }

    def load_extras(self, tensors: Tensors) -> None:
        self.cameras = self._camera_norms(tensors, self.description)

    def extras_at_site(self, states: Iterable[tuple[int, Message]]) -> Tensors:
        """Its cameras' norms. A client that has trained holds its norm among its own tensors."""
        found: Tensors = {}
        for number, state in states if self.calibrates else ():
            held = {f"camera_norm.{key}": t for key, t in state.get("camera_norm", {}).items()} | state.get(OWN, {})
            keys = [key for key in self.norm() if f"camera_norm.{key}" in held]
            found |= {f"{_CLIENTS}{number}.{key}": held[f"camera_norm.{key}"].cpu() for key in keys}
        return found

    def _camera_norms(self, tensors: Tensors, data: dict[str, Any]) -> dict[str, Tensors]:
        """A run leaves its clients' norms, which are merged by camera. A saved model has the cameras' own."""
        norms: dict[str, Tensors] = {}
        for key in self.norm():
            for name in tensors:
                if name.startswith((_CAMERAS, _CLIENTS)) and name.endswith(f".{key}"):
                    norms.setdefault(name.removesuffix(f".{key}"), {})[key] = tensors[name]
        cameras = {owner.removeprefix(_CAMERAS): norm for owner, norm in norms.items() if owner.startswith(_CAMERAS)}
        clients: dict[str, list[Tensors]] = {}
        for number, camera in enumerate(data.get("client_cameras", ())):
            if f"{_CLIENTS}{number}" in norms:
                clients.setdefault(camera, []).append(norms[f"{_CLIENTS}{number}"])
        for camera, found in clients.items():
            cameras[camera] = merge_statistics(found) if self.on_pixels else merge(found, [1] * len(found))
        return cameras
