"""Matching the cameras and subjects that an option names with those in the data."""

import re

from fedcv.errors import FedCVError, listing, require, suggestion
from fedcv.video.io.manifest import distinct

Names = list[str | int] | str | int | None
"""Cameras or subjects as users give them: a list, one name, or names joined by commas. 36-70 is a range."""

_RANGE = re.compile(r"(\d+)-(\d+)")


def match(given: Names, known: list[str]) -> dict[str, list[str]]:
    """For each name that is given, the known ones that it stands for."""
    if given is not None and not isinstance(given, list):
        given = [given] if str(given) in known else [part.strip() for part in str(given).split(",")]
    found = {}
    for name in map(str, given or ()):
        if name in known:
            found[name] = [name]
        elif ends := _RANGE.fullmatch(name):
            found[name] = [k for k in known if k.isdecimal() and int(ends[1]) <= int(k) <= int(ends[2])]
        else:  # 4 also names a camera that the manifest spells 04 or 4.0
            found[name] = [k for k in known if name.isdigit() and re.fullmatch(rf"0*{name}(\.0+)?", k)]
    return found


def resolve(given: Names, known: list[str], option: str, column: str, whole: bool = True) -> list[str]:
    """The known names that an option gives. Unless the data is ``whole``, it may give others too."""
    found, option = match(given, known), option if option.startswith("--") else f"data.{option}"
    for name, matches in found.items():
        if not matches and not whole:
            continue
        require(known, f"{option} names {name}, but the manifest has no {column}s.")
        if _RANGE.fullmatch(name):
            require(matches, f"{option}: no {column} is in {name}. The {column}s are {listing(known)}.")
        elif len(matches) != 1:
            raise FedCVError(
                f"{option}: there is no {column} {name}.{suggestion(name, known)} The {column}s are {listing(known)}."
            )
    return distinct(name for matches in found.values() for name in matches)
