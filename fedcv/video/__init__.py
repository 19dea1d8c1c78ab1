"""Action recognition and re-identification on clips from several cameras."""

from typing import TYPE_CHECKING

from fedcv._lazy import on_first_use

if TYPE_CHECKING:
    from fedcv.video.data.batches import each_clip
    from fedcv.video.data.clips import ClipDataModule
    from fedcv.video.data.synthetic import SyntheticClips
    from fedcv.video.data.tracklets import ReIDDataModule
    from fedcv.video.encoders.basic import Encoder, FlowEncoder, JoinedEncoder, MotionEncoder
    from fedcv.video.encoders.pretrained import ImageEncoder, VideoEncoder, VideoVAE
    from fedcv.video.io.decode import sample_frames
    from fedcv.video.models.action import ActionClient
    from fedcv.video.models.reid import ReIDClient

__all__ = [
    "ActionClient",
    "ClipDataModule",
    "Encoder",
    "FlowEncoder",
    "ImageEncoder",
    "JoinedEncoder",
    "MotionEncoder",
    "ReIDClient",
    "ReIDDataModule",
    "SyntheticClips",
    "VideoEncoder",
    "VideoVAE",
    "each_clip",
    "sample_frames",
]
_HOMES = {
    "models.action": "ActionClient",
    "data.batches": "each_clip",
    "data.clips": "ClipDataModule",
    "encoders.basic": "Encoder FlowEncoder JoinedEncoder MotionEncoder",
    "io.decode": "sample_frames",
    "encoders.pretrained": "ImageEncoder VideoEncoder VideoVAE",
    "models.reid": "ReIDClient",
    "data.tracklets": "ReIDDataModule",
    "data.synthetic": "SyntheticClips",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = on_first_use(globals(), _HOMES)
