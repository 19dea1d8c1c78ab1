"""What pretrained encoders share: finding, naming and loading their weights.

A model is loaded only when a clip needs encoding, only from safetensors, and never with code from its repository.
"""

import hashlib
import importlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedcv.data.policy import check_model
from fedcv.errors import FedCVError, listing, require, require_positive
from fedcv.system.devices import choose_device
from fedcv.video.encoders.base import Encoder

_log = logging.getLogger("fedcv")


class Pretrained(Encoder):
    option: ClassVar[str] = "data.encoder"
    """How errors name it."""

    def __init__(self, name: str, frames: int, size: tuple[int, int], batch_size: int, device: str | None) -> None:
        check_model(name)
        require_positive(type(self).__name__, frames=frames, size=min(size), batch_size=batch_size)
        folder = Path(name).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else name
        self.frames, self.size, self.batch_size = frames, size, batch_size
        self._device = choose_device(device or "auto", f"{type(self).__name__}: device")

    def settings(self) -> dict[str, Any]:
        """A local model is also known by its files' contents, so that replacing them does not reuse old latents."""
        folder, digest = Path(self.name), hashlib.blake2b(digest_size=12)
        if not folder.is_dir():
            return super().settings()
        folder = folder / "vae" if (folder / "vae").is_dir() else folder
        for path in sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")]):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "blake2b").digest())
        return {**super().settings(), "contents": digest.hexdigest()}

    def _load(
        self, transformers: Any, processor: str, kind: str = "AutoModel", **options: Any
    ) -> tuple[Any, dict[str, Any]]:
        """A model, and its processor's settings. Those are read as JSON, because its class needs torchvision."""
        options |= {"use_safetensors": True, "trust_remote_code": False, "dtype": torch.float32}
        with _without_load_report():
            model, found = getattr(transformers, kind).from_pretrained(
                self.name, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
        misfits = sorted(key for key, *_ in found["mismatched_keys"])
        require(not misfits, f"{self.option}: in {self.name}, {listing(misfits)} do not have the shapes of its config.")
        if missing := sorted(key for key in found["missing_keys"] if "pooler." not in key):  # nothing reads a pooler
            _log.warning("%s has no weights for %s, so those are random.", self.name, listing(missing))
        find = partial(transformers.utils.cached_file, self.name, _raise_exceptions_for_missing_entries=False)
        if own := find(processor):
            return model, json.loads(Path(own).read_bytes())
        whole = find("processor_config.json")  # as a processor of several parts saves it
        parts = json.loads(Path(whole).read_bytes()) if whole else {}
        settings: Any = parts.get("video_processor" if "video" in processor else "image_processor") or parts.get(
            "image_processor"
        )
        require(settings, f"{self.option}: {self.name} has no {processor}, which says how its pixels are scaled.")
        return model, settings

    @contextmanager
    def _loading(self, library: str) -> Iterator[Any]:
        try:
            module = importlib.import_module(library)
        except ModuleNotFoundError as error:
            raise FedCVError(f"{self.option}: {self.name} needs the extra: pip install '.[encoders]'.") from error
        try:
            yield module
        except FedCVError:
            raise
        except Exception as error:  # the hub and both libraries have many types for a model that is not there
            reason = " ".join(str(error).split())[:400]
            raise FedCVError(
                f"{self.option}: cannot load {self.name}. Give a model's name on the Hugging Face hub, or a folder "
                f"with its config and safetensors weights. ({reason})"
            ) from error


@contextmanager
def _without_load_report() -> Iterator[None]:
    """The table that transformers prints is mostly of weights that nothing here uses, such as a classifier's."""

    def other(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(other)
    try:
        yield
    finally:
        logger.removeFilter(other)


def normalised(pixels: Tensor, settings: dict[str, Any]) -> Tensor:
    """RGB bytes [..., 3], as a processor with these settings scales them."""
    if not settings.get("do_normalize", True):
        return pixels / 255
    mean, std = (torch.tensor(settings.get(key, 0.5), device=pixels.device) for key in ("image_mean", "image_std"))
    return (pixels / 255 - mean) / std
