"""Action recognition on clips from several cameras."""

from fedcv.video.action import ActionClient
from fedcv.video.data import ClipDataModule
from fedcv.video.encoders import Encoder, MotionEncoder
from fedcv.video.synthetic import SyntheticClips
from fedcv.video.transformer import VideoTransformer

__all__ = ["ActionClient", "ClipDataModule", "Encoder", "MotionEncoder", "SyntheticClips", "VideoTransformer"]
