"""A manifest of WARD's frames as single stills: a small data set for re-identification.

    python benchmarks/ward_stills.py DATA/ward [--validation] > stills.csv

People 1 to 35 train and 36 to 70 are tested. With --validation, 1 to 20 train and 21 to 35 are tested. Every fifth
still of a tested person on a camera is a query, and the others are the gallery.
"""

import argparse
import csv
import sys
from collections import Counter
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--validation", action="store_true")
options = parser.parse_args()
trained, last = (20, 35) if options.validation else (35, 70)
manifest, taken = csv.writer(sys.stdout), Counter[tuple[int, int]]()
manifest.writerow(["path", "camera", "label", "split"])
for path in sorted((options.folder / "frames").resolve().iterdir()):
    person, camera = int(path.name[:4]), int(path.name[4:8])
    taken[person, camera] += 1
    role = "query" if taken[person, camera] % 5 == 1 else "gallery"
    if person <= last:
        manifest.writerow([path, camera, person, "train" if person <= trained else role])
