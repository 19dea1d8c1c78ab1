"""Which of a table's columns are its ids, labels and sites, and which others are not features either."""

from collections.abc import Container
from typing import Any

import numpy as np

from fedclust.data.readers.dataset import Layout, is_among
from fedclust.data.readers.doubts import ENOUGH, names_the_rows
from fedclust.data.readers.header import Header
from fedclust.data.readers.names import (
    ROLES,
    is_like_id,
    is_like_label,
    is_numbered,
    is_value,
    may_be_measured,
    role_of,
)
from fedcv.data.tables import as_text
from fedcv.errors import require

KEEP = "--data.keep_columns makes it a feature"


class Roles:
    """Roles go first to the columns that are ``chosen`` or named for them. ``settle`` then looks at the cells.

    Args:
        known: A trained model's columns, in lower case, which are features whatever they look like.
        only: The role that the table is for, if it has no features.

    Attributes:
        columns: By role, the column that plays it.
    """

    def __init__(
        self,
        where: object,
        header: Header,
        names: list[str],
        layout: Layout,
        known: Container[str],
        chosen: dict[str, str],
        only: str | None,
    ) -> None:
        self._header, self._names, self._layout, self._only = header, names, layout, only
        self._skipped = {c for c, name in enumerate(names) if is_among(name, layout.skip_columns)}
        self._features = {
            c for c, n in enumerate(names) if n.casefold() in known or n.casefold() in layout.keep_columns
        }
        free = [column for column in range(len(names)) if column not in self._skipped and column not in self._features]
        self.columns: dict[str, int] = {}
        for role, option in zip(ROLES, ("id_column", "labels", "skip_columns"), strict=True):
            found = [c for c, name in enumerate(names) if name.casefold() == chosen.get(role, "\0").casefold()]
            found = found or [column for column in free if role_of(names[column]) == role]
            # pandas may have written its row numbers beside the ids
            found = [c for c in found if names[c].casefold() not in ("index", "unnamed: 0")] or found[-1:]
            both = " and ".join(names[column] for column in found)
            require(len(found) < 2, f"{where}: {both} could each be the {role}. Choose with --data.{option}.")
            self.columns |= {role: found[0]} if found else {}
        if only:
            self.columns.setdefault(only, len(names) - 1)
        free = [column for column in free if column not in self.columns.values()]
        self._may_be_ids = [column for column in free if is_like_id(names[column])]
        if free[:1] == [0] and (only or not is_value(header.first[0]) or not names[0]):
            self._may_be_ids.append(0)

    def text_columns(self) -> list[int]:
        """Those whose cells must stay as they are written."""
        return [*self.columns.values(), *self._may_be_ids]

    def settle(self, frame: Any) -> None:
        for column in self._may_be_ids:
            is_category = self._header.names and self._names[column] and _has_few_values(frame[column])
            if self._only or not (is_category or _is_measured(frame[column], self._names[column])):
                self.columns.setdefault("id", column)
        last = len(self._names) - 1
        if self._header.numbered[1:] == [1] and _has_few_values(frame[last]):
            self.columns.setdefault("label", last)  # as pandas.concat([features, labels], axis=1) leaves it

    def others(self, frame: Any) -> list[int]:
        """The columns without a role, apart from unnamed row numbers and the emptiness after a last delimiter."""
        roles = set(self.columns.values())
        return [c for c, name in enumerate(self._names) if c not in roles and (name or (c and frame[c].notna().any()))]

    def why_not_a_feature(self, column: int, cells: Any, only_known: bool) -> str | None:
        name = self._names[column]
        if column in self._skipped:
            return "as asked"
        if only_known and column not in self._features:
            return "because the model does not know it"
        if column in self._features or is_among(name, self._layout.keep_columns):
            return None
        if (is_like_id(name) and not _is_measured(cells, name)) or _counts_rows(cells, column, name):
            return f"because it looks like an id ({KEEP})"
        is_coordinate = name.casefold() == "y" and "x" in map(str.casefold, self._names)
        if is_like_label(name) and _has_few_values(cells) and not is_coordinate:
            return f"because it looks like a label (--data.labels scores against it, and {KEEP})"
        return None

    def keys(self, frame: Any) -> list[str]:
        """The names, in lower case, of the ids, or else of the columns that give each row its own name or number."""
        if not self._header.names:
            return []
        if "id" in self.columns and self._names[self.columns["id"]]:
            return [self._names[self.columns["id"]].casefold()]
        found = []
        for column in self.others(frame):
            cells = frame[column]
            if (
                column in self._skipped
                or column in self._features
                or (cells.dtype.kind == "f" and (cells != cells.round()).any())
            ):
                continue
            if (not column or len(cells) >= ENOUGH) and cells.is_unique and cells.notna().all():
                texts = as_text(cells)
                is_key = (
                    all(map(str.isdecimal, texts)) if not column else _counts_rows(cells, column, self._names[column])
                )
                found += [column] * (is_key or not any(text[:1].isdigit() or is_value(text) for text in texts))
        return [self._names[column].casefold() for column in found if self._names[column]]

    def unusual(self) -> dict[str, str]:
        """By role, the name of its column, unless that says so itself."""
        named = {role: self._names[column] for role, column in self.columns.items() if self._header.names}
        return {role: name for role, name in named.items() if name and role_of(name) != role}


def _has_few_values(cells: Any) -> bool:
    return 2 * cells.nunique() <= len(cells)


def _is_measured(cells: Any, name: str) -> bool:
    """Under a name that an id might have too, these are values that recur or have fractions."""
    return may_be_measured(name) and (
        _has_few_values(cells) or bool(as_text(cells).str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any())
    )


def _counts_rows(cells: Any, column: int, name: str) -> bool:
    if cells.dtype.kind not in "fiu":
        cells = as_text(cells)
        if not all(cell.isascii() and cell.isdecimal() for cell in cells):
            return False
    return names_the_rows(cells.to_numpy(float, na_value=np.nan), first=not column, numbered=is_numbered(name))
