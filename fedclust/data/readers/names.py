"""What the name of a column, or the content of a cell, says that it is."""

import re

from fedcv.data.tables import NUMBER

ROLES = {
    "id": r"(sample|subject|patient|record|row)?ids?|sample|index|unnamed:0",
    "label": r"(true|class|gt)?labels?|(true)?class|class(id|name)|target|(ground)?truth|ytrue",
    "site": r"(site|client)(id)?",
}
"""Names, in lower case and without spaces, that give a column its role."""
MISSING = {
    *("", "na", "nan", "n/a", "n.a.", "#n/a", "#null!", "null", "?", ".", "<na>", "nat", "missing", "unknown"),
    *("not available", "not applicable", "not evaluated", "not reported", "not recorded"),
}
_ID = (
    r"(.* )?(ids?|uuid|guid|identifier|mrn|barcode|accession)( \d+)?|id .*|#|unnamed \d+"
    r"|[uep]id|seqn|(u?subj|pat)(id|no)"
    r"|(sample|subject|patient|participant|respondent|person|record|case|row|line|serial|obs)"
    r" ?(id|no|nr|num|number|code|key|name|names|index)?"
)
_MAYBE_ID = r"no|nr|idx|index|key"  # or nitric oxide, a refractive index, a musical key
_NUMBERED = r"(.* )?(no|nr|num|number|code|key|ref|account|chart|serial|zip|phone)"
_LABEL = (
    r"(.* )?(labels?|cluster|truth)( .*)?|(true )?(class|target|group|outcome|subtype|species|category)|gt|y( true)?"
)
_AMOUNTS = {"n", "count", "size", "area", "density", "distance"}  # cluster_size is measured


def role_of(name: str) -> str | None:
    plain = re.sub(r"[\s_.-]", "", name.casefold())
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, plain)), None)


def is_like_id(name: str) -> bool:
    return role_of(name) == "id" or bool(re.fullmatch(f"{_ID}|{_MAYBE_ID}", _words(name)))


def may_be_measured(name: str) -> bool:
    return bool(re.fullmatch(_MAYBE_ID, _words(name)))


def is_numbered(name: str) -> bool:
    return bool(re.fullmatch(_NUMBERED, _words(name)))


def is_like_label(name: str) -> bool:
    words = _words(name)
    return role_of(name) == "label" or bool(re.fullmatch(_LABEL, words) and not _AMOUNTS & set(words.split()))


def _words(name: str) -> str:
    """Those of ResponseId or of Entrez_Gene_Id, so that "lipid" does not end in the word "id"."""
    return re.sub(r"[\s_.:-]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().casefold()


def as_mark(cell: str) -> str:
    """Equal for [Not Available] and not available, or for -999 and -999.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell.casefold().replace("\u2212", "-").strip("[] "))


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) or cell.casefold() in ("true", "false")


def is_value(cell: str) -> bool:
    """Whether it could stand in a column of numbers."""
    return is_number(cell) or as_mark(cell) in MISSING
