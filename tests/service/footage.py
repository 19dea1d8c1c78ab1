"""Synthetic footage of a textured block that moves in one of a few ways."""

from pathlib import Path

import numpy as np

from benchmarks.recordings import noisy, write

RATE = 15
MOVES = {
    "down": lambda t: (24 * t - 12, 0),
    "right": lambda t: (0, 24 * t - 12),
    "shake": lambda t: (0, 7 * np.sin(12 * t)),
    "up": lambda t: (12 - 24 * t, 0),
}
FIRST = ("down", "right", "shake")


def picture(label, progress, size=(64, 48), centre=(32, 24), person=0):
    frame = np.full(size, 90, np.uint8)
    top, left = (round(middle + offset) - 6 for middle, offset in zip(centre, MOVES[label](progress), strict=True))
    frame[top : top + 12, left : left + 12] = 170 + 6 * np.add.outer(np.arange(12) // 2, np.arange(12) // 3) + person
    return frame


def write_clips(folder, labels=FIRST, people=5, takes=1):
    """Two cameras. The clips last from 1.2 to 2 seconds. The first take's name ends in its person and camera."""
    Path(folder).mkdir()
    rows = ["path,camera,label,subject"]
    for label in labels:
        for take, person, camera in np.ndindex(takes, people, 2):
            steps = np.linspace(0, 1, 18 + 3 * person)
            look = {"centre": (32 + camera, 24 + take % 2), "person": 5 * person + camera + take}
            name = f"{label}{person}{camera}{'+' * take}.mp4"
            write(Path(folder, name), [picture(label, step, **look) for step in steps], RATE)
            rows.append(f"{name},{camera + 1},{label},p{person + 1}")
    Path(folder, "clips.csv").write_text("\n".join(rows) + "\n")


def record(path, labels=("shake", "down", "right"), times=None, still=3.0, noise=4, wide=True, **options):
    """Each action lasts 1.6 s, after a still stretch. The block jumps to its next start in the middle of that."""
    period = still + 1.6
    stamps = np.arange(0, period * len(labels) + still / 2, 1 / RATE) if times is None else times
    where = ((96, 128), (62, 30)) if wide else ()

    def at(second):
        number = min(len(labels) - 1, max(0, int((second - still / 2) // period)))
        return picture(labels[number], np.clip((second - number * period - still) / 1.6, 0, 1), *where)

    frames = noisy(map(at, stamps), noise, np.random.default_rng(0))
    write(Path(path), frames, RATE, times=() if times is None else times, **options)
    return [(number * period + still, (number + 1) * period, label) for number, label in enumerate(labels)]
