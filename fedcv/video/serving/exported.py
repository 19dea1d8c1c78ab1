"""A model for clips as a function of tensors, with its encoder if that has no weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fedcv.errors import listing, require
from fedcv.module import Exportable
from fedcv.storage.names import stored_name
from fedcv.video.encoders.motion import FlowEncoder, FlowSummaryEncoder, MotionEncoder
from fedcv.video.encoders.pixels import Pixels
from fedcv.video.models.client import ClipClient
from fedcv.video.serving.footage import crop_of

_INSIDE = [stored_name(cls) for cls in (FlowEncoder, FlowSummaryEncoder, MotionEncoder, Pixels)]


class _Function(nn.Module):
    def __init__(self, model: ClipClient, with_encoder: bool, labels: list[str] | None) -> None:
        super().__init__()
        self.model, self._encoder, self._labels = model, model.encoder if with_encoder else None, labels

    def forward(self, clips: Tensor) -> tuple[Tensor]:
        model: Any = self.model
        latents = self._encoder.encode(clips) if self._encoder else clips
        return (model.answer(latents)[:, : len(self._labels)].softmax(1) if self._labels else model(latents),)


def exportable(
    model: ClipClient, labels: list[str] | None, camera: str | None, with_encoder: bool | None
) -> Exportable:
    """Its output is the probabilities of the ``labels``, or without any the embedding."""
    model, data, notices = copy.deepcopy(model).cpu().eval(), model.description, []
    settings, (tokens, dimensions) = data["encoder"], data["latent_shape"]
    fits = settings["encoder"] in _INSIDE
    require(fits or not with_encoder, "--with_encoder: only an encoder without weights can go inside the file.")
    require(not model.on_pixels or with_encoder is not False, "--with_encoder: a backbone's input is always frames.")
    inside = fits and with_encoder is not False
    if camera is not None:
        known = listing(model.cameras) or "none"
        require(str(camera) in model.cameras, f"--camera: the model has no norm for {camera}. Calibrated: {known}.")
        model.set_norm(model.cameras[str(camera)])
    elif model.calibrates:
        notices.append(f"It has the cameras' joint norm. For one camera's, add --camera: {listing(model.cameras)}.")

    about: dict[str, Any] = {"task": "actions", "classes": labels, "says_unknown": labels != model.classes}
    about = about if labels else {"task": "re-identification", "similarity": "dot product"}
    about |= {"encoder": settings, "encoder_inside": inside, "camera": camera}
    if inside:
        about["sampling"] = {"frames": settings["frames"], "size": settings["size"], "crop": crop_of(data)}
        how = "RGB frames at even times from the clip's first to its last, upright, and resized by area"
        if crop_of(data) == "motion":
            how = "RGB frames at even times from the clip's first to its last, cropped to what moves"
            notices.append(
                "The crop to motion is not inside the file. fedcv.video.sample_frames does it, without PyTorch."
            )
        about["inputs"] = {"frames": f"uint8 [batch, {settings['frames']}, {listing(settings['size'])}, 3]: {how}"}
    else:
        how = f"the output of {settings['encoder']}"
        if not settings["encoder"]:
            how = "rows of a clip's features, at round(linspace(0, rows - 1, tokens)); the middle row for one token"
        about["inputs"] = {"latents": f"float32 [batch, {tokens}, {dimensions}]: {how}"}
        notices.append(f"The encoder is not inside the file, so its input is {how}.")

    def examples(count: int) -> dict[str, Tensor]:
        if inside:
            coarse = torch.rand(count, 3, settings["frames"] // 4 + 1, 8, 6)
            smooth = nn.functional.interpolate(coarse, (settings["frames"], *settings["size"]), mode="trilinear")
            return {"frames": (255 * smooth).permute(0, 2, 3, 4, 1).contiguous().to(torch.uint8)}
        latents, weights = torch.randn(count, tokens, dimensions), model.state_dict()
        if "backbone.gain" in weights:
            latents = latents * (1 / weights["backbone.gain"]).nan_to_num(posinf=0) + weights["backbone.mean"]
        return {"latents": latents * weights.get("camera_norm.scale", 1) + weights.get("camera_norm.mean", 0)}

    output = "probabilities" if labels else "embedding"
    return Exportable(_Function(model, inside, labels), examples, [output], about, notices)
