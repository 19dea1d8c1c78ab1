"""Write a manifest for the Surveillance Camera Fight Dataset (Aktı, Tataroğlu and Ekenel, IPTA 2019).

    python benchmarks/fights.py DATA/fights [--shuffle SEED] > fights.csv

Clips of one source video show one scene, so they stay together. The sources are numbered in the order of videos.txt,
or in a shuffled one, and dealt among five cameras. Clips that are not listed one by one under a source are left out.
"""

import argparse
import csv
import random
import re
import sys
from pathlib import Path

CAMERAS = 5


def sources(folder: Path) -> list[list[Path]]:
    found: list[list[Path]] = []
    for line in (folder / "videos.txt").read_text().splitlines():
        if line.startswith("http"):
            found.append([])
        elif name := re.match(r"((no)?fi\d+):", line):
            found[-1].append(folder / ("noFight" if name[2] else "fight") / f"{name[1]}.mp4")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--shuffle", type=int)
    options = parser.parse_args()
    listed = sources(options.data.resolve())
    if options.shuffle is not None:
        random.Random(options.shuffle).shuffle(listed)
    rows = {path: (path, n % CAMERAS + 1, path.parent.name) for n, paths in enumerate(listed) for path in paths}
    csv.writer(sys.stdout).writerows([("path", "camera", "label"), *rows.values()])
