"""Action recognition and re-identification on clips from several cameras."""

from typing import TYPE_CHECKING

from fedcv._lazy import on_first_use

if TYPE_CHECKING:
    from fedcv.video.action import ActionClient
    from fedcv.video.batches import each_clip
    from fedcv.video.data import ClipDataModule
    from fedcv.video.encoders import Encoder, FlowEncoder, JoinedEncoder, MotionEncoder
    from fedcv.video.io.decode import sample_frames
    from fedcv.video.pretrained import ImageEncoder, VideoEncoder, VideoVAE
    from fedcv.video.reid import ReIDClient
    from fedcv.video.reid_data import ReIDDataModule
    from fedcv.video.synthetic import SyntheticClips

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
    "action": "ActionClient",
    "batches": "each_clip",
    "data": "ClipDataModule",
    "encoders": "Encoder FlowEncoder JoinedEncoder MotionEncoder",
    "io.decode": "sample_frames",
    "pretrained": "ImageEncoder VideoEncoder VideoVAE",
    "reid": "ReIDClient",
    "reid_data": "ReIDDataModule",
    "synthetic": "SyntheticClips",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = on_first_use(globals(), _HOMES)
