"""What a study's run depends on, so that a finished one is never mistaken for another."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from fedcv.errors import FedCVError
from fedcv.run.configs import find_config, read_configs, shipped_configs
from fedcv.storage.digests import digest
from fedcv.storage.upgrades import first_config_parts
from fedcv.study.cases import Case


class Match(Enum):
    SAME = auto()
    EARLIER_RECIPE = auto()
    """The user's options and files are the same, but a shipped config has changed."""
    OTHER = auto()


class Identities:
    """It reads each config once, so a study is judged by the files as they were when it started."""

    def __init__(self) -> None:
        self._shipped = {path.resolve(): name for name, path in shipped_configs().items()}
        self._digests = cache(self._read)

    def of(self, case: Case) -> dict[str, Any]:
        """For its record: its words with each config's digest, and the digests of the user's own files alone."""
        words, found = self._configs(case)
        return {"identity": [words, [one["whole"] for one in found]], "own": [one["own"] for one in found]}

    def match(self, case: Case, record: dict[str, Any]) -> Match:
        now, then = self.of(case), record.get("identity")
        if then == now["identity"]:
            return Match.SAME
        words, found = self._configs(case)
        if not then or then[0] != words or any(one["whole"] is None for one in found):
            return Match.OTHER
        if "own" in record:
            return Match.EARLIER_RECIPE if record["own"] == now["own"] else Match.OTHER
        same = all(
            one["shipped"] or held in (one["whole"], one["first"]) for held, one in zip(then[1], found, strict=True)
        )
        return Match.EARLIER_RECIPE if same else Match.OTHER

    def _configs(self, case: Case) -> tuple[list[str], list[dict[str, Any]]]:
        words = [part for word in case.arguments for part in word.split("=", word.startswith("-"))]
        return words, [self._digests(name) for flag, name in pairwise(words) if flag in ("--config", "-c")]

    def _read(self, name: str) -> dict[str, Any]:
        try:
            path = find_config(name)
            whole = [repr(options) for _, options in read_configs(path)]
            own = list(self._own_parts(path))
        except FedCVError:  # the run will fail, and say why
            return dict.fromkeys(("whole", "own", "first", "shipped"))
        first = [repr(one) for part in own for one in (first_config_parts(part) if isinstance(part, str) else [part])]
        return {
            "whole": digest(whole),
            "own": digest(list(map(repr, own))),
            "first": digest(first),
            "shipped": path.resolve() in self._shipped,
        }

    def _own_parts(self, path: Path) -> Iterator[str | dict[str, Any]]:
        """The options in the user's files, in order, with the name of each shipped config where it is included."""
        for place, options in read_configs(path, stop_at=self._shipped):
            yield self._shipped.get(place.resolve(), options)
