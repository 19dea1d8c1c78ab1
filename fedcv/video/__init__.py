"""Action recognition and re-identification on clips from several cameras."""

from fedcv.video.action import ActionClient
from fedcv.video.batches import each_clip
from fedcv.video.data import ClipDataModule
from fedcv.video.encoders import Encoder, FlowEncoder, JoinedEncoder, MotionEncoder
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
]
