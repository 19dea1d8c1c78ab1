"""The error for mistakes that the user can mend, and the checks that raise it."""

import difflib
import logging
from collections.abc import Iterable
from typing import NoReturn


class FedCVError(ValueError):
    """A mistake in an option, a file or a set-up. The command prints it without a traceback."""


class NotApplicableError(FedCVError):
    """A method cannot run on this data at all. A study shows that in its place, and continues."""

    START = "Not applicable: "

    def __init__(self, reason: str) -> None:
        super().__init__(self.START + reason.removeprefix(self.START))


def require(condition: object, message: str) -> None:
    if not condition:
        raise FedCVError(message)


def refuse(feature: str, advice: str) -> NoReturn:
    raise FedCVError(f"{feature} is not supported in a federation: {advice}.")


def warn_unused(option: str, reason: str) -> None:
    logging.getLogger("fedcv").warning("%s has no effect, because %s.", option, reason)


def require_positive(owner: str, **options: float | None) -> None:
    """Refuse any of ``owner``'s options that is zero, negative or NaN. ``None`` means unset, and passes."""
    for name, value in options.items():
        require(value is None or value > 0, f"{owner}: {name} must be above 0, not {value}.")


def require_non_negative(owner: str, **options: float) -> None:
    for name, value in options.items():
        require(value >= 0, f"{owner}: {name} must be 0 or more, not {value}.")


def require_rate(owner: str, **options: float) -> None:
    """Refuse any option outside [0, 1)."""
    for name, value in options.items():
        require(0 <= value < 1, f"{owner}: {name} must be at least 0 and below 1, not {value}.")


def require_choice(owner: str, name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    require(value in choices, f"{owner}: {name} must be one of {listing(choices)}, not {value!r}.")


def listing(items: Iterable[object], limit: int = 12) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known word. Empty if none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""
