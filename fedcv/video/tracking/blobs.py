"""A fast detector for a fixed camera: whatever differs from the background."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from fedcv.video.io.decode import Size
from fedcv.video.io.motion import working_size
from fedcv.video.tracking.people import (
    RESTING,
    Person,
    around,
    body_of,
    centre,
    grown,
    library,
    pixels_of,
    shared_area,
    sides,
)

_ALONE, _SHARED = 0.9, 0.5  # the confidence of a blob, and of a place in one that several people make up
_LEAST_CHANGE, _DEVIATIONS = 22.0, 6.0  # levels of a colour; and of the noise, over its median
_SHADOW, _SHADOW_TINT = 0.62, 0.08  # a shadow keeps this much of the light, and of each colour nearly alike
_GREY = 1.0  # levels by which the colours of a grey picture differ
_FORGET, _FORGET_COVERED = 3.0, 120.0  # seconds in which the background takes on what it sees
_SPECK, _SMALLEST = 8e-5, 5e-4  # shares of the frame: a part of a person, and a new person
_SHORTEST, _PART = 0.6, 0.8  # a new person's height over the usual one; and a blob's, over its person's
_SLIM, _LARGEST = np.array([0.45, 1.12]), np.array([0.8, 1.3])  # one person's width and height, over the usual height
_FEWEST_WALKERS, _MOST_WALKERS = 30, 1000  # boxes
_FIGURE = 24  # pixels from which an upright blob may be a whole person
_UPHEAVAL = 0.6  # if this share of the frame changes, it is the light or the camera
_GHOST = 1.4  # how much sharper the background must be than the frame, along a blob's outline
_REST, _SLOW = 10.0, 0.25  # for how many seconds someone may be still, and below how many heights a second


class Blobs:
    """Blobs of foreground, as the people who are being followed explain them.

    Pieces that lie where one person is expected are joined, as when a post cuts that person in two. Where several
    people make up one blob, each is placed in it by how they last looked. Anything that moves counts as a person.
    """

    preview = 4.0

    def __init__(self) -> None:
        self._cv = library("cv2")

    def frame_size(self, height: int, width: int) -> Size:
        return working_size(height, width)

    def start(self, frames: Sequence[np.ndarray]) -> None:
        some = np.stack([self._cv.blur(frame, (3, 3)) for frame in frames[:: -(-len(frames) // 9)]])
        self._background = np.sort(some, 0)[len(some) // 2].astype(np.float32)
        self._time: float | None = None
        self._walkers: deque[tuple[float, float]] = deque(maxlen=_MOST_WALKERS)

    def detect(self, frame: np.ndarray, time: float, people: Sequence[Person]) -> np.ndarray:
        blobs, areas = self._blobs(frame, time)
        expected = [person.expected(time) for person in people]
        claims: dict[int, list[int]] = {}
        found: list[np.ndarray] = []
        for number in sorted(range(len(people)), key=lambda number: -people[number].seen):
            person, shared = people[number], shared_area(expected[number], blobs)
            fits = shared > 0.3 * np.minimum(sides(blobs).prod(1), sides(person.box).prod())
            rests = np.hypot(*person.velocity) < _SLOW * sides(person.box)[1]
            if rests and person.seen < max(other.seen for other in people) - 1:  # it takes no blob from someone else
                fits[list(claims)] = False
            if fits.any():
                claims.setdefault(int(np.argmax(shared * fits)), []).append(number)
            elif rests and time - person.seen < _REST and _is_still_there(frame, person):
                found.append(np.append(person.box, RESTING))

        boxes, new = {blob: blobs[blob] for blob in claims}, list[np.ndarray]()
        for blob in sorted(set(range(len(blobs))) - claims.keys(), key=lambda blob: -areas[blob]):
            owners = [b for b in claims if any(_belongs(blobs[blob], boxes[b], expected[n]) for n in claims[b])]
            if usual := self._usual_height(blobs[blob]):
                owners = [b for b in owners if sides(around([boxes[b], blobs[blob]]))[0] < _LARGEST[0] * usual]
            near = [place for place, box in enumerate(new) if _is_piece(blobs[blob], box)]
            if owners:
                boxes[owners[0]] = around([boxes[owners[0]], blobs[blob]])
            elif near:
                new[near[0]] = around([new[near[0]], blobs[blob]])
            elif areas[blob] >= _SMALLEST * frame[..., 0].size:
                new.append(blobs[blob])
        found += [np.append(box, _ALONE) for box in new if sides(box)[1] >= _SHORTEST * self._usual_height(box)]
        for blob, numbers in claims.items():
            if len(numbers) == 1:
                found.append(self._alone(frame, boxes[blob], people[numbers[0]], expected[numbers[0]]))
            elif (sides(boxes[blob]) < _SLIM * self._usual_height(boxes[blob])).all():  # the others are hidden
                found.append(np.append(boxes[blob], _SHARED))
            else:
                placed = self._placed(frame, boxes[blob], [(people[n], expected[n]) for n in numbers])
                found += [np.append(box, _SHARED) for box in placed]
        if len(self._walkers) < _FEWEST_WALKERS:
            found = _gathered(found, len(frame))
        return np.array(found).reshape(-1, 5)

    def _usual_height(self, box: np.ndarray) -> float:
        """That of the people who have walked at this depth of the picture, or 0 until enough have."""
        if len(self._walkers) < _FEWEST_WALKERS:
            return 0.0
        rows, heights = np.array(self._walkers).T
        slope = np.mean((rows - rows.mean()) * (heights - heights.mean())) / (rows.var() + 100)
        return float(heights.mean() + slope * (box[3] - rows.mean()))

    def _alone(self, frame: np.ndarray, blob: np.ndarray, person: Person, expected: np.ndarray) -> np.ndarray:
        """The box of the only person in a blob, with its confidence. People do not change their size at once."""
        (width, height), own = sides(blob), sides(expected)
        at_edge = (blob[:2] <= 1).any() or (blob[2:] >= np.array(frame.shape[1::-1]) - 1).any()
        if height < _PART * own[1] and not at_edge and height < _PART * (self._usual_height(expected) or np.inf):
            inside = (blob[:2] - expected[:2]).clip(None, 0) + (blob[2:] - expected[2:]).clip(0)
            return np.append(expected + np.tile(inside, 2), _SHARED)
        usual = self._usual_height(blob)
        if usual and not at_edge and (sides(blob) > np.maximum(_LARGEST * usual, own)).any():
            return np.append(self._matched(frame, blob, person, expected)[1], _SHARED)
        if not at_edge and height > 1.8 * width and np.hypot(*person.velocity) > _SLOW * height:
            self._walkers.append((blob[3], height))
        return np.append(blob, _ALONE)

    def _blobs(self, frame: np.ndarray, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Their boxes [N, 4] and areas [N]. The background learns from the frame."""
        cv, smooth = self._cv, self._cv.blur(frame, (3, 3))
        background = cv.convertScaleAbs(self._background)
        red, green, blue = cv.split(cv.absdiff(smooth, background))
        change = cv.max(cv.max(red, green), blue)
        mask = (change > max(_LEAST_CHANGE, _DEVIATIONS * np.median(change[::8, ::8]))).view(np.uint8)
        if mask.mean() > _UPHEAVAL:
            mask[:], self._background = 0, smooth.astype(np.float32)
        if np.ptp(smooth[::8, ::8], axis=2).mean() > _GREY:  # without colour, a dark sleeve would pass for a shadow
            _clear_shadows(mask, smooth, background)
        thinnest = np.ones((max(3, len(mask) // 70 | 1), 3), np.uint8)  # wires and tapes go
        mask = cv.morphologyEx(mask, cv.MORPH_OPEN, thinnest)
        mask = cv.morphologyEx(mask, cv.MORPH_CLOSE, np.ones((7, 3), np.uint8))

        boxes, areas = [], []
        for outline in cv.findContours(mask, cv.RETR_EXTERNAL, cv.CHAIN_APPROX_NONE)[0]:
            left, top, width, height = cv.boundingRect(outline)
            box = np.array([left, top, left + width, top + height], float)
            if _sharpness(background, outline) > _GHOST * _sharpness(smooth, outline):  # someone has left this place
                inside = pixels_of(grown(box, 2, 2), frame.shape)
                np.copyto(self._background[inside], smooth[inside], where=mask[inside][..., None] > 0)
            elif (area := cv.contourArea(outline)) >= _SPECK * mask.size:
                boxes.append(box)
                areas.append(area)
        elapsed, self._time = 0 if self._time is None else time - self._time, time
        covered = cv.dilate(mask, np.ones((5, 5), np.uint8))
        for seconds, where in ((_FORGET_COVERED, covered), (_FORGET, 1 - covered)):
            cv.accumulateWeighted(smooth, self._background, min(1.0, elapsed / seconds), where)
        return np.array(boxes).reshape(-1, 4), np.array(areas)

    def _placed(self, frame: np.ndarray, blob: np.ndarray, people: list[tuple[Person, np.ndarray]]) -> list[np.ndarray]:
        """The boxes of people who share a blob, but for those who are wholly hidden."""
        found = sorted((self._matched(frame, blob, *each) for each in people), key=lambda match: match[0])
        boxes = np.array([box for _, box in found])
        for edge in range(4):  # someone is at each of the blob's edges
            outermost = boxes[:, edge].argmin() if edge < 2 else boxes[:, edge].argmax()
            if abs(gap := blob[edge] - boxes[outermost, edge]) < 0.4 * sides(boxes[outermost])[edge % 2]:
                boxes[outermost, edge % 2 :: 2] += gap / 2
        return [
            box
            for number, box in enumerate(boxes)
            if not (shared_area(box, boxes[:number]) > 0.75 * sides(box).prod()).any()
        ]

    def _matched(
        self, frame: np.ndarray, blob: np.ndarray, person: Person, expected: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The place in the blob, near the expected one, that looks most like the person; and how unlike it is."""
        shift = (blob[:2] - expected[:2]).clip(0) + (blob[2:] - expected[2:]).clip(None, 0)
        box = expected + np.tile(np.where(sides(blob) > sides(expected), shift, centre(blob) - centre(expected)), 2)
        reach = 0.1 * sides(box)[1]
        rows, columns = pixels_of(grown(body_of(box), reach, reach), frame.shape)
        searched, body = frame[rows, columns], person.body
        if searched.shape[0] < body.shape[0] or searched.shape[1] < body.shape[1]:
            return np.inf, box
        unlike = self._cv.matchTemplate(searched, body, self._cv.TM_SQDIFF) / body.size
        down, across = np.indices(unlike.shape)
        moves = np.stack([across + columns.start, down + rows.start], -1) - body_of(box)[:2]
        costs = np.sqrt(unlike.clip(0)) + 8 * np.square(moves / reach).sum(-1)
        best = np.unravel_index(costs.argmin(), costs.shape)
        return float(costs[best]), box + np.tile(moves[best], 2)


def _clear_shadows(mask: np.ndarray, picture: np.ndarray, background: np.ndarray) -> None:
    places = np.flatnonzero(mask)
    kept = (picture.reshape(-1, 3)[places] + 1.0) / (background.reshape(-1, 3)[places] + 1.0)
    darkest, lightest = kept.min(1), kept.max(1)
    mask.flat[places[(darkest > _SHADOW) & (lightest < 1) & (lightest - darkest < _SHADOW_TINT)]] = 0


def _sharpness(picture: np.ndarray, outline: np.ndarray) -> float:
    """The mean step in a picture across an outline [N, 1, 2]."""
    columns, rows = (outline[:, 0, axis].clip(2, side - 3) for axis, side in enumerate(picture.shape[1::-1]))
    pairs = ((picture[rows + a, columns + b], picture[rows - a, columns - b]) for a, b in ((0, 2), (2, 0)))
    return sum(float(np.abs(one.astype(np.int16) - other).mean()) for one, other in pairs)


def _is_still_there(frame: np.ndarray, person: Person) -> bool:
    now = frame[pixels_of(body_of(person.box), frame.shape)]
    return now.shape == person.body.shape and np.abs(now.astype(np.int16) - person.body).mean() < _LEAST_CHANGE


def _belongs(piece: np.ndarray, box: np.ndarray, expected: np.ndarray) -> bool:
    """Whether a blob is part of a person who has that box so far. Two who walked as one, and part, are not."""
    inside = shared_area(piece, grown(expected, *0.15 * sides(expected))) > 0.7 * sides(piece).prod()
    whole, tall = sides(around([piece, box])), min(sides(piece)[1], sides(box)[1])
    two = tall > 0.7 * whole[1] and whole[0] > 0.6 * whole[1]
    as_one = whole[0] < 0.6 * sides(expected)[1] and whole[1] < 1.15 * sides(expected)[1]
    return bool((inside and not two) or as_one) or _is_piece(piece, box)


def _gathered(found: list[np.ndarray], frame_height: int) -> list[np.ndarray]:
    """Boxes that overlap, or are small and near, as one.

    Until someone has walked, a person has no known size. Someone who stands in the background shows only as limbs.
    """
    whole: list[np.ndarray] = []
    for box in sorted(found, key=lambda box: (box[4] <= RESTING, -sides(box).prod())):
        for other in whole:
            gap = np.maximum(box[:2] - other[2:4], other[:2] - box[2:4]).max()
            lengths = sides(box).max(), sides(other).max()
            reach = min(1.2 * max(lengths), 0.25 * frame_height) * (min(lengths) < 0.3 * frame_height)
            figures = all(sides(each)[1] > max(_FIGURE, 1.3 * sides(each)[0]) for each in (box, other))
            if gap < (0 if figures else reach) and (gap < 0 or sides(around([box, other])).max() < 4 * lengths[0]):
                other[:4] = around([box, other]) if box[4] > RESTING else other[:4]
                break
        else:
            whole.append(box)
    return whole


def _is_piece(piece: np.ndarray, box: np.ndarray) -> bool:
    """Whether it is a small blob right beside a box, or one above or below it, as legs are under a sign."""
    gaps = np.maximum(piece[:2] - box[2:], box[:2] - piece[2:])
    small = sides(piece).prod() < 0.3 * sides(box).prod() and gaps.max() < 0.08 * sides(box)[1]
    (width, height), narrower = sides(around([piece, box])), min(sides(piece)[0], sides(box)[0])
    return bool(small or (gaps[0] < -0.5 * narrower and gaps[1] < 0.3 * height and height < 3.8 * width))
