"""The paths under which classes are stored, in models, configs and the keys of cached latents.

A class is stored under the path of its module. When it moves, that path gets a row here, and it keeps being stored so.
"""

import re

_EXPORTED_BY = {
    "fedclust.cca.model.CCAClient": "fedclust",
    "fedclust.data.Digits": "fedclust",
    "fedclust.data.MultiViewDataModule": "fedclust",
    "fedclust.h2.AutoencoderClient": "fedclust",
    "fedclust.joined.JoinedClient": "fedclust",
    "fedclust.spectral.SpectralClient": "fedclust",
    "fedcv.engine.partition.ByGroup": "fedcv",
    "fedcv.engine.partition.Dirichlet": "fedcv",
    "fedcv.engine.partition.IID": "fedcv",
    "fedcv.video.action.ActionClient": "fedcv.video",
    "fedcv.video.data.ClipDataModule": "fedcv.video",
    "fedcv.video.encoders.FlowEncoder": "fedcv.video",
    "fedcv.video.encoders.JoinedEncoder": "fedcv.video",
    "fedcv.video.encoders.MotionEncoder": "fedcv.video",
    "fedcv.video.pretrained.ImageEncoder": "fedcv.video",
    "fedcv.video.pretrained.VideoEncoder": "fedcv.video",
    "fedcv.video.pretrained.VideoVAE": "fedcv.video",
    "fedcv.video.reid.ReIDClient": "fedcv.video",
    "fedcv.video.reid_data.ReIDDataModule": "fedcv.video",
    "fedcv.video.synthetic.SyntheticClips": "fedcv.video",
}
"""By stored path, the package that exports the class. So a further move within that package needs no change here."""


def stored_name(cls: type) -> str:
    for path, package in _EXPORTED_BY.items():
        if path.endswith(f".{cls.__qualname__}") and cls.__module__.startswith(f"{package}."):
            return path
    return f"{cls.__module__}.{cls.__qualname__}"


def with_current_paths(text: str) -> str:
    """A stored path, or a config's text, with each class under a path that imports."""

    def current(found: re.Match[str]) -> str:
        package = _EXPORTED_BY.get(found[0])
        return f"{package}.{found[0].rpartition('.')[2]}" if package else found[0]

    return re.sub(r"[\w.]+", current, text)
