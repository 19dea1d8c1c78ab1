"""An image model of transformers that trains on a clip's frames."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedcv.engine.message import Tensors
from fedcv.errors import FedCVError, listing, require
from fedcv.system.devices import memory_limit
from fedcv.video.encoders.image_model import ImageEncoder, call_options, feature_map
from fedcv.video.models.augment import erase, mirror_and_shift, relight

_PICTURES_AT_ONCE = 64
_OF_THE_CHECKPOINT = ("id2label", "label2id", "architectures", "transformers_version")


class _Source(ImageEncoder):
    option = "model.backbone"


def read_pretrained(name: str) -> tuple[dict[str, Any], Tensors]:
    """An image model's config, as JSON values and with the ``colours`` of its processor; and its weights."""
    model, colours = _Source(name, device="cpu").whole()
    config = json.loads(model.config.to_json_string(use_diff=False))
    kept = {key: value for key, value in config.items() if key[0] != "_" and key not in _OF_THE_CHECKPOINT}
    return kept | {"colours": colours.tolist()}, model.state_dict()


class ImageBackbone(nn.Module):
    """From frames [B, frames, height · width · 3] to embeddings [B, width]. In training mode it augments them.

    A frame's features are pooled over its places, and pass a BatchNorm. A clip's are the mean of its frames'.

    Args:
        config: As ``read_pretrained`` gives it. The weights start at random.
        size: A frame's height and width.
        layers: The stages whose outputs are joined. Those after the last are dropped. By default the model's output.
        stripes: Pool each of so many horizontal stripes, by its mean plus its maximum. By default, the mean of all.
        train_from: The first stage that trains, where 0 is the stem. BatchNorm's statistics follow the data in all.
        last_stride: If given, the stride of the last stage's convolutions that have one.
        mirror: Mirror half the training clips.
        shift: Move a training clip by up to this share of its height and width.
        erase: The share of training clips in which a rectangle is blanked.
        relight: Brighten or darken a training clip by up to this share, and tint it a little.
        both_sides: Outside training, a clip's features are the mean of its own and its mirror image's.

    Attributes:
        stages: The names of the stages that train.
        widths: How many of the features come from each of the ``layers``, in rising order.
    """

    colours: Tensor

    def __init__(
        self,
        config: dict[str, Any],
        size: tuple[int, int],
        layers: Sequence[int] | None = None,
        stripes: int | None = None,
        train_from: int = 0,
        last_stride: int | None = None,
        mirror: bool = False,
        shift: float = 0.0,
        erase: float = 0.0,
        relight: float = 0.0,
        both_sides: bool = False,
    ) -> None:
        super().__init__()
        self.size, self._mirror, self._shift, self._erase = (size[0], size[1]), mirror, shift, erase
        self._relight, self._both_sides = relight, both_sides
        self.register_buffer("colours", torch.tensor(config["colours"]), persistent=False)
        self.network = _network(config)
        self._layers, self._stripes = sorted(layers or ()), stripes
        path, stages = _stages(self.network)
        if layers:
            require(
                1 <= min(layers) <= max(layers) <= len(stages),
                f"model.layers: the backbone has the stages 1 to {len(stages)}, not {listing(layers)}.",
            )
            del stages[max(layers) :]
        require(
            0 <= train_from <= len(stages) + 1,
            f"model.train_from: the backbone has the stem 0 and the stages 1 to {len(stages)}. Give one of those, or "
            f"{len(stages) + 1} to train only what follows them, and not {train_from}.",
        )
        self.stages = [f"network.{path}.{number}" for number in range(max(0, train_from - 1), len(stages))]
        ordered = list(self.network.parameters())
        reached = set(stages[: max(0, train_from - 1)].parameters())
        if train_from:
            first = next(stages.parameters())
            reached.update(ordered[: next(place for place, one in enumerate(ordered) if one is first)])
        for parameter in reached:
            parameter.requires_grad_(False)
        if last_stride:
            strided = [m for m in stages[-1].modules() if isinstance(m, nn.Conv2d) and max(m.stride) > 1]
            require(strided, "model.last_stride: the backbone's last stage has no convolution with a stride.")
            for layer in strided:
                layer.stride = (last_stride, last_stride)
        self.widths, self._bytes_a_picture = self._probe()
        self.width = sum(self.widths)
        self.neck = nn.BatchNorm1d(self.width, affine=False)
        self.train()

    def forward(self, clips: Tensor) -> Tensor:
        frames = clips.unflatten(2, (*self.size, 3))
        if self.training:
            if frames.shape[0] * frames.shape[1] == 1:  # BatchNorm needs two
                frames = frames.expand(-1, 2, -1, -1, -1)
            self._check_memory(frames)
            frames = mirror_and_shift(frames, self._mirror, self._shift)
            frames = relight(frames, self._relight) if self._relight else frames
        elif self._both_sides and not self.neck.training:  # one side is enough to measure a camera's statistics
            frames = torch.cat([frames, frames.flip(3)], 1)
        pixels = self.colours[0] + (frames / 255) @ self.colours[1:]
        pictures = (erase(pixels, self._erase) if self.training else pixels).flatten(0, 1)
        whole = self.training or torch.compiler.is_exporting()
        parts = [pictures] if whole else pictures.split(_PICTURES_AT_ONCE)
        features = torch.cat([self.neck(torch.cat(self._features(part), 1).float()) for part in parts])
        return features.unflatten(0, (-1, frames.shape[1])).mean(1)

    def _features(self, pictures: Tensor) -> list[Tensor]:
        """Pictures [N, height, width, 3] lie channels-last in memory, and the convolutions keep that layout."""
        options = call_options(self.network, pictures)
        output = self.network(pictures.permute(0, 3, 1, 2), output_hidden_states=bool(self._layers), **options)
        states = [output.hidden_states[n] for n in self._layers] if self._layers else [output.last_hidden_state]
        return [self._pooled(state) for state in states]

    def _pooled(self, state: Tensor) -> Tensor:
        if not self._stripes:
            return state.mean(1) if state.ndim == 3 else state.mean((2, 3))
        places = feature_map(state, self.network, self.size, "model.backbone")
        require(
            places.shape[2] >= self._stripes,
            f"model.stripes is {self._stripes}, and the backbone's features have {places.shape[2]} rows. Take fewer "
            "stripes, earlier model.layers, or a larger data.encoder.size.",
        )
        stripes = places.tensor_split(self._stripes, 2)
        return torch.cat([stripe.mean((2, 3)) + stripe.amax((2, 3)) for stripe in stripes], 1)

    def _probe(self) -> tuple[list[int], int]:
        """Each layer's width, and the bytes that the backward pass needs of one picture, in FP32."""
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor

        self.network.eval()
        try:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
                widths = [part.shape[1] for part in self._features(torch.zeros(1, *self.size, 3))]
        except (ValueError, RuntimeError) as error:
            raise FedCVError(
                f"model.backbone fails on frames of size {self.size}. Change data.encoder.size. ({error})"
            ) from error
        for weight in self.network.state_dict().values():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        return widths, sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    def _check_memory(self, frames: Tensor) -> None:
        """Linux seldom refuses memory. It ends the process instead, without a word."""
        count, halved = frames.shape[0] * frames.shape[1], torch.is_autocast_enabled(frames.device.type)
        needed, there = count * self._bytes_a_picture / (1 + halved), memory_limit(frames.device)
        require(
            needed < there,
            f"A batch of {count} pictures needs at least {needed / 1e9:.1f} GB, and there are {there / 1e9:.1f}. Lower "
            "data.batch_size, and make up for it with trainer.accumulate_grad_batches; or raise model.train_from.",
        )


def _network(config: dict[str, Any]) -> Any:
    """A stored config may name neither code to fetch nor an implementation, which could be on the hub."""
    try:
        from transformers import AutoConfig, AutoModel
    except ModuleNotFoundError as error:
        raise FedCVError("model.backbone needs the extra: pip install '.[encoders]'.") from error

    def harmless(pairs: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in pairs.items() if "implementation" not in key and key != "colours"}

    settings = json.loads(json.dumps(config), object_hook=harmless)
    model = AutoModel.from_config(AutoConfig.for_model(**settings), trust_remote_code=False, dtype=torch.float32)
    return getattr(model, "vision_model", model)


def _stages(network: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of modules that holds the most weights, with its name."""
    lists = [(path, module) for path, module in network.named_modules() if isinstance(module, nn.ModuleList)]
    require(lists, "model.backbone: this model has no list of stages. Choose another.")
    return max(lists, key=lambda named: sum(parameter.numel() for parameter in named[1].parameters()))
