"""A manifest's columns of times, under whatever names.

A column that may say where a segment lies is never passed over, as every row would then stand for its whole file. It is
read if its meaning is plain, and refused if not.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from fedcv.data.tables import read_number
from fedcv.errors import FedCVError, listing, require
from fedcv.system.console import say

Row = dict[str, str]
Segment = tuple[float | None, float | None]
Lengths = Callable[[Row], tuple[float, float] | None]
"""The seconds and frames of a row's source, if it can be read. Only a video has seconds; NaN is unknown."""

_STARTS = "start starts started starting begin begins beginning onset from t0 tstart tbegin tmin inpoint"
_ENDS = "end ends ended ending stop finish offset to until t1 tend tstop tmax outpoint"
_SPANS = "duration dur length len"
_ROLES = {"start": set(_STARTS.split()), "end": set(_ENDS.split()), "span": set(_SPANS.split())}
_UNITS = {"s": 1, "sec": 1, "secs": 1, "second": 1, "seconds": 1, "ms": 1000, "msec": 1000, "milliseconds": 1000}
_FILLERS = {"time", "t", "ts", "timestamp", "clip", "segment", "seg", "action", "event", "at", "in"}
_FRAMES = {"frame", "frames", "nframes", "numframes", "framecount"}
_WORDS = (
    "time times timestamp timestamps timecode tc smpte pts millis minute minutes first last "
    "interval segment segments span window "
    "anfang beginn ende dauer zeit von bis début debut fin durée duree temps inicio início fim duración tiempo inizio "
    "fine durata eind einde начало конец время 开始 结束 开始时间 结束时间 開始 終了 開始時間 終了時間 시작 종료"
)
_TIMELY = {*_WORDS.split(), *_FRAMES, *_UNITS.keys() - {"s"}, *(word for words in _ROLES.values() for word in words)}
_EDGES, _NUMBERINGS = _ROLES["start"] | _ROLES["end"], {"id", "idx", "index", "count", "unnamed"}
_OTHERS = (
    "name rank score confidence weight fps rate width height size x y w h x0 x1 x2 y0 y1 y2 xmin xmax ymin ymax left "
    "right top bottom box bbox age take fold class category"
)
_NOT_TIMES = set(_OTHERS.split())
_RUN_ON = re.compile(
    r"(start|begin|end|stop|first|last|frame|time)(time(?:stamp)?|frames?|sec(?:ond)?s?|ms|start|end|stop)"
)
_CLOCK = re.compile(r"\d+(:\d\d){1,3}([.,;]\d+)?|[\d.,]+ ?(ms|secs?|min)|\d+[.,]\d+ ?s|(\d+h ?)?\d+m ?[\d.]+s")
_NUMBERS = re.compile(r"[\[(+-]?[\d.,:]+ ?s?( ?(-+>?|–|to|[,; ]) ?[\d.,:]+ ?s?)?[\])]?")  # one, or two
_RANGE, _DIGIT = re.compile(r"\d+[.:][\d.:]+ ?(-+>?|–|to) ?[\d.:]+"), re.compile(r"\d")
_DATE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?\b.*|\d{4}-\d\d-\d\dT.*|\d\d?[-/.]\d\d?[-/.]\d{4}\b.*|[12]\d{9,}([.,]\d+)?"
)
_FILES_ASKED = 32


def read_segments(manifest: Path, table: list[tuple[int, Row]], others: list[str], lengths: Lengths) -> list[Segment]:
    """Each row's start and end. ``others`` names the columns that the manifest's reader does not know."""
    rows = [row for _, row in table]
    others = [name for name in others if _words(name)[:1] != ["note"] and any(row[name] for row in rows)]
    columns = _columns(rows, others, lengths)
    segments = [_segment(row, columns, f"{manifest}, line {line}") for line, row in table]
    if renamed := [f"{name} ({'s' if unit == 1 else 'ms'})" for name, unit in columns.values() if name in others]:
        say(f"{manifest}: the segments' times are read from {' and '.join(renamed)}.")
    unread = [name for name in others if name not in dict(columns.values())]
    doubtful = _doubtful(list(zip(rows, segments, strict=True)), unread, lengths)
    require(
        not doubtful,
        f"{manifest} may give segments' times in {listing(doubtful)}, which cannot be read as they are. If so, give "
        "them as the columns start and end: seconds from the video's first frame, or frame indices from 0 for frames "
        f"and features. If not, begin each name with note, as in note_{next(iter(doubtful), '')}.",
    )
    return segments


def _columns(rows: list[Row], others: list[str], lengths: Lengths) -> dict[str, tuple[str, int]]:
    """By role, the column and how many of its units make a second. Other names count only as a pair, and for videos."""
    own = {role: (role, 1) for role in ("start", "end") if any(row.get(role) for row in rows)}
    found = defaultdict[str, list[tuple[str, int]]](list)
    for name in others:
        words = [word for word in _words(name) if word not in _FILLERS]
        unit = _UNITS[words.pop()] if len(words) == 2 and words[1] in _UNITS else 1
        for role in (role for role, names in _ROLES.items() if len(words) == 1 and words[0] in names):
            found[role] += [(name, unit)] * _most(_is_time, [row[name] for row in rows if row[name]])
    taken = {role: names[0] for role, names in found.items() if len(names) == 1} | own
    if "end" in taken:
        taken.pop("span", None)
    plain = len(taken) == 2 and "start" in taken and len({unit for _, unit in taken.values()}) == 1
    if taken == own or not plain or any(length and not length[0] for length in map(lengths, _some(rows))):
        return own
    if taken.get("end", ("",))[0] == "offset" and taken["start"][0] != "onset":  # elsewhere, an offset is a start
        return own
    return taken


def _segment(row: Row, columns: dict[str, tuple[str, int]], where: str) -> Segment:
    times = {
        role: _read_time(row[name], f"{where}, {name}") / unit for role, (name, unit) in columns.items() if row[name]
    }
    start = times.get("start")
    end = round((start or 0) + times["span"], 9) if "span" in times else times.get("end")
    require(end is None or end > (start or 0), f"{where}: end ({end}) must come after start ({start or 0}).")
    return start, end


def _doubtful(clips: list[tuple[Row, Segment]], names: list[str], lengths: Lengths) -> list[str]:
    """The columns that look like times, in the rows that lack a start or an end, or repeat another's footage."""
    same = defaultdict[tuple[str, Segment], list[Row]](list)
    for row, segment in clips:
        same[row["path"], segment].append(row)
    repeats = [group for group in same.values() if len(group) > 1]
    rows = [row for row, segment in clips if None in segment or len(same[row["path"], segment]) > 1]
    names = [name for name in names if not _is_something_else(name) and any(row[name] for row in rows)]
    if not names or all(lengths(row) == (0, 1) for row in _some(rows)):  # a still has no segments
        return []
    found = set()
    for name in names:
        tells_apart = any(len({row[name] for row in group}) > 1 for group in repeats)
        found |= {name} if _looks_like_times(name, [row for row in rows if row[name]], tells_apart, lengths) else set()
    for pair in pairwise(names):
        found |= set(pair) if _could_be_segments(rows, *pair, lengths) else set()
    return [name for name in names if name in found]


def _is_something_else(name: str) -> bool:
    """As frame_width or clip_id are, but not frame_id or take_start."""
    words = set(_words(name))
    if words & {"start", "end"}:
        return bool(words & {"x", "y"})
    return bool(words & _NOT_TIMES or (words & _NUMBERINGS and not words & {*_EDGES, *_FRAMES, "time"}))


def _looks_like_times(name: str, rows: list[Row], tells_apart: bool, lengths: Lengths) -> bool:
    """``tells_apart`` says that the column differs between rows that would otherwise be the same footage."""
    cells, words = [row[name] for row in rows], {*_words(name), *_words(re.sub(r"\d", " ", name))}
    if _most(_DATE.fullmatch, cells):  # most likely when it was filmed
        return tells_apart or bool(words & _EDGES)
    is_clock = _most(_CLOCK.fullmatch, cells)
    if not is_clock and not _most(_NUMBERS.fullmatch, cells):
        return bool(words & _TIMELY and (tells_apart or words & {"start", "end"})) and _most(_DIGIT.search, cells)
    timely = is_clock or words & _TIMELY or name in ("in", "out", "t") or _most(_RANGE.fullmatch, cells)
    return tells_apart or bool(timely and (words & _ROLES["start"] or not _is_whole_length(rows, name, lengths)))


def _is_whole_length(rows: list[Row], name: str, lengths: Lengths) -> bool:
    """Whether a column such as duration only says how long each file is, in seconds, milliseconds or frames."""
    rounded = not any(re.search(r"[.,]\d*[1-9]", row[name]) for row in rows)
    for row in _some(rows):
        if not _is_time(row[name]):
            return False
        if length := lengths(row):
            (seconds, frames), value = length, _read_time(row[name], name)
            slack = 0.15 + 0.01 * seconds + 0.85 * rounded
            in_time = seconds and min(abs(value - seconds), abs(value / 1000 - seconds)) <= slack
            if not (in_time or abs(value - frames) <= 1 + 0.01 * frames):
                return False
    return True


def _could_be_segments(rows: list[Row], first: str, second: str, lengths: Lengths) -> bool:
    """Whether two columns of numbers rise from one to the other in every row, and stay within each row's file."""
    rows = [row for row in rows if row[first] and row[second]]
    if len({row[first] for row in rows}) < 2 or not all(
        _is_time(row[first]) and _is_time(row[second]) and _read_time(row[first], "") < _read_time(row[second], "")
        for row in rows
    ):
        return False
    ends = [(_read_time(row[second], ""), length) for row in _some(rows) if (length := lengths(row))]
    return bool(ends) and all(end <= max(length) + 1 for end, length in ends)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _RUN_ON.sub(r"\1 \2 ", name))


def _some(rows: list[Row]) -> list[Row]:
    return rows[:: -(-len(rows) // _FILES_ASKED) or 1]


def _most(test: Callable[[str], object], cells: Collection[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def _is_time(text: str) -> bool:
    with suppress(FedCVError):
        return _read_time(text, "") < 1e9  # and not seconds since 1970
    return False


def _read_time(text: str, where: str) -> float:
    """A number, or a time such as 1:02:03.5."""
    require("-" not in text[:1] and ":-" not in text, f"{where}: {text} is negative.")
    value = 0.0
    for part in text.split(":", 2):
        value = value * 60 + read_number(part, where)
    return value
