"""What a detector and the tracker share. A box is (left, top, right, bottom), in pixels."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedcv.errors import FedCVError
from fedcv.video.io.decode import Size

SURE, RESTING = 0.8, 0.1
"""The confidence from which a box can start a track; and the one that only keeps a track alive."""

_STRIPES = 6


@dataclass
class Person:
    """The latest of a track.

    Attributes:
        time: The second of ``box``.
        seen: The last second at which the detector saw the person.
        velocity: Pixels a second, to the right and down.
        colours: As ``colours_in`` gives them, over the latest sure boxes.
        body: The pixels of ``body_of`` the last sure box.
    """

    box: np.ndarray
    time: float
    seen: float
    velocity: np.ndarray
    colours: np.ndarray
    body: np.ndarray

    def expected(self, time: float) -> np.ndarray:
        return self.box + np.tile(self.velocity, 2) * (time - self.time)


class Detector(Protocol):
    preview: float
    """The seconds of footage that ``start`` wants."""

    def frame_size(self, height: int, width: int) -> Size:
        """The size at which it takes such frames."""

    def start(self, frames: Sequence[np.ndarray]) -> None:
        """Begin a recording, which begins with these frames."""

    def detect(self, frame: np.ndarray, time: float, people: Sequence[Person]) -> np.ndarray:
        """Boxes with their confidences [N, 5], in RGB bytes [height, width, 3]."""


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise FedCVError(f"Tracking needs {error.name}. Install it with pip install 'fedcv[tracking]'.") from error
    except ImportError as error:
        raise FedCVError(f"OpenCV cannot start ({error}). On Debian, install libgl1 and libglib2.0-0.") from error


def pixels_of(box: np.ndarray, shape: Sequence[int]) -> tuple[slice, slice]:
    """The box's rows and columns in a picture. It has at least one of each."""
    left, top, right, bottom = box.round().astype(int).tolist()
    top, left = min(max(top, 0), shape[0] - 1), min(max(left, 0), shape[1] - 1)
    return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))


def grown(box: np.ndarray, across: float, down: float) -> np.ndarray:
    """By so many pixels on each side."""
    return box + np.array([-across, -down, across, down])


def sides(box: np.ndarray) -> np.ndarray:
    """Width and height, of one box or of many."""
    return box[..., 2:4] - box[..., :2]


def centre(box: np.ndarray) -> np.ndarray:
    return (box[..., :2] + box[..., 2:4]) / 2


def around(boxes: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    return np.concatenate([np.min(boxes, 0)[:2], np.max(boxes, 0)[2:4]])


def shared_area(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (np.minimum(box[2:4], others[..., 2:4]) - np.maximum(box[:2], others[..., :2])).clip(0).prod(-1)


def body_of(box: np.ndarray) -> np.ndarray:
    """The middle of a box, which has little of the background."""
    return grown(box, *-sides(box) * (0.2, 0.08))


def colours_in(frame: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The median colour of each stripe of the body, from head to foot [stripes, 3]."""
    body = frame[pixels_of(body_of(box), frame.shape)]
    rows, columns = (np.arange(n) * side // n for n, side in zip((4 * _STRIPES, 8), body.shape, strict=False))
    return np.median(body[rows][:, columns].reshape(_STRIPES, -1, 3), 1)
