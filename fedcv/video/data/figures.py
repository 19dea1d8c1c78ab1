"""Articulated figures that act in three dimensions, and the virtual cameras that film them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

HEIGHT, WIDTH = 64, 48
_OVERSAMPLE = 2


@dataclass(frozen=True)
class Pose:
    """Joint angles in radians. A limb is (forward swing, sideways lift, bend); all zeros is standing still."""

    right_arm: tuple[float, float, float] = (0.0, 0.1, 0.1)
    left_arm: tuple[float, float, float] = (0.0, 0.1, 0.1)
    right_leg: tuple[float, float, float] = (0.0, 0.05, 0.0)
    left_leg: tuple[float, float, float] = (0.0, 0.05, 0.0)
    lean: float = 0.0
    jump: float = 0.0


def _wave(effort: float, beat: float) -> Pose:
    return Pose(right_arm=(0.3 * effort, (2.4 + 0.5 * beat) * effort, 0.4))


def _punch(effort: float, beat: float) -> Pose:
    guard = 1.0 * effort
    return Pose(
        (guard * (1 + 0.6 * beat), 0.2, guard * (1 - beat)), (guard * (1 - 0.6 * beat), 0.2, guard * (1 + beat))
    )


def _kick(effort: float, beat: float) -> Pose:
    return Pose(right_leg=(1.4 * effort**3, 0.3 * effort, -np.sin(np.pi * effort)), lean=-0.2 * effort)


def _squat(effort: float, beat: float) -> Pose:
    arm, leg = (1.3 * effort, 0.1, 0.1), (1.4 * effort, 0.3 * effort, -2.2 * effort)
    return Pose(arm, arm, leg, leg, lean=0.3 * effort)


def _bow(effort: float, beat: float) -> Pose:
    return Pose(lean=1.2 * effort)


def _march(effort: float, beat: float) -> Pose:
    right, left = max(beat, 0), max(-beat, 0)
    return Pose((-0.6 * beat, 0.1, 0.5), (0.6 * beat, 0.1, 0.5), (right, 0.05, -1.5 * right), (left, 0.05, -1.5 * left))


def _star_jump(effort: float, beat: float) -> Pose:
    spread = (1 + beat) / 2
    arm, leg = (0.0, 2.5 * spread, 0.1), (0.0, 0.45 * spread, 0.0)
    return Pose(arm, arm, leg, leg, jump=0.1 * (1 - beat**2))


def _stretch(effort: float, beat: float) -> Pose:
    arm = (2.8 * effort, 0.3, 0.1)
    return Pose(arm, arm, lean=-0.15 * effort)


ACTIONS: dict[str, Callable[[float, float], Pose]] = {
    action.__name__[1:].replace("_", "-"): action
    for action in (_wave, _punch, _kick, _squat, _bow, _march, _star_jump, _stretch)
}
"""Each maps an effort, which rises from 0 to 1 and falls back, and a beat between −1 and 1 to a pose."""


def perform(action: str, stature: float, rng: np.random.Generator) -> np.ndarray:
    """One performance, as bones [frames, bone, end, xyz] in metres. The last bone ends in the middle of the head."""
    time = np.linspace(0, 1, rng.integers(18, 29)) ** rng.uniform(0.8, 1.25)
    efforts = np.sin(np.pi * time).clip(0) * rng.uniform(0.8, 1.05)
    beats = np.sin(2 * np.pi * (time * rng.uniform(1.7, 2.6) + rng.uniform()))
    bones = np.stack([_bones(ACTIONS[action](effort, beat)) for effort, beat in zip(efforts, beats, strict=True)])
    return stature * bones @ _turn(rng.uniform(-0.6, 0.6)) + rng.uniform(-0.08, 0.08, 3) * [1, 0, 1]


def _turn(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), 0, -np.sin(angle)], [0, 1, 0], [np.sin(angle), 0, np.cos(angle)]])


def _bones(pose: Pose) -> np.ndarray:
    """x is the figure's left, y is up and z is forward. Its lower foot is on the floor, unless it jumps."""
    spine = np.array([0, np.cos(pose.lean), np.sin(pose.lean)])
    limbs = (
        (pose.right_leg, -1, np.array([-0.1, 0, 0]), 0.44),
        (pose.left_leg, 1, np.array([0.1, 0, 0]), 0.44),
        (pose.right_arm, -1, 0.52 * spine - [0.18, 0, 0], 0.3),
        (pose.left_arm, 1, 0.52 * spine + [0.18, 0, 0], 0.3),
    )
    bones = []
    for (swing, lift, bend), side, joint, length in limbs:
        bones.append((joint * [0, 1, 1], joint))
        for angle in (swing, swing + bend):
            direction = np.array([side * np.sin(lift), -np.cos(lift) * np.cos(angle), np.cos(lift) * np.sin(angle)])
            bones.append((joint, joint := joint + length * direction))
    skeleton = np.array([*bones, (np.zeros(3), 0.72 * spine)])
    skeleton[..., 1] += pose.jump - skeleton[:6, :, 1].min()
    return skeleton


class Camera:
    """A pinhole camera with its own place, lens, backdrop and light."""

    def __init__(self, azimuth: float, rng: np.random.Generator) -> None:
        tilt = rng.uniform(0.05, 0.4)
        pitch = np.array([[1, 0, 0], [0, np.cos(tilt), np.sin(tilt)], [0, -np.sin(tilt), np.cos(tilt)]])
        self._rotation = _turn(azimuth) @ pitch
        self._focal = rng.uniform(1.6, 1.85) * HEIGHT * _OVERSAMPLE
        self._gain = rng.uniform(0.7, 1.1)
        patches = rng.integers(130, 230, (5, 4, 3), dtype=np.uint8)
        self._backdrop = Image.fromarray(patches).resize((WIDTH * _OVERSAMPLE, HEIGHT * _OVERSAMPLE))

    def film(self, bones: np.ndarray, colour: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """RGB bytes [frames, height, width, 3]."""
        seen = (bones - [0, 0.95, 0]) @ self._rotation
        points = seen[..., :2] * [1, -1] * self._focal / (4 - seen[..., 2:]) + np.array(self._backdrop.size) / 2
        frames = []
        for lines in points:
            image = self._backdrop.copy()
            draw = ImageDraw.Draw(image)
            for line in lines:
                draw.line(line.ravel().tolist(), fill=colour, width=3 * _OVERSAMPLE)
            draw.circle(lines[-1, 1].tolist(), 3.5 * _OVERSAMPLE, fill=colour)
            frames.append(np.asarray(image.reduce(_OVERSAMPLE)))
        noise = rng.normal(0, 2, (len(frames), HEIGHT, WIDTH, 1))
        return (np.stack(frames) * self._gain + noise).clip(0, 255).astype(np.uint8)
