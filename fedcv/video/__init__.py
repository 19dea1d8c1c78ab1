"""Action recognition and re-identification on clips from several cameras."""

from fedcv.video.action import ActionClient
from fedcv.video.data import ClipDataModule
from fedcv.video.encoders import Encoder, FlowEncoder, MotionEncoder
from fedcv.video.pretrained import ImageEncoder, VideoVAE
from fedcv.video.reid import ReIDClient
from fedcv.video.reid_data import ReIDDataModule
from fedcv.video.synthetic import SyntheticClips

__all__ = [
    "ActionClient",
    "ClipDataModule",
    "Encoder",
    "FlowEncoder",
    "ImageEncoder",
    "MotionEncoder",
    "ReIDClient",
    "ReIDDataModule",
    "SyntheticClips",
    "VideoVAE",
]
