"""A table's row, whatever file it came from."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from langdims_jax.data.text import require_readable_length
from langdims_jax.errors import InputError

type Cells = tuple[int, list[str]]  # a line's number, and what it holds
type HeaderScore = Callable[[Sequence[str]], int]  # how many wanted columns some names hold
HEADER_SEARCH_ROWS = 20


class Doubtful(str):
    """A spreadsheet's error, or a cell whose shown text is unknown. It is refused if it is used."""

    __slots__ = ()


class Row(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]
    sheet: str = ""  # where a workbook has several that are read

    @property
    def place(self) -> str:
        return f"{self.path}, {f'sheet {self.sheet}, ' if self.sheet else ''}line {self.line}"

    @property
    def columns(self) -> dict[str, Any]:
        """The fields, and those inside `translation`, as Hugging Face's data sets nest them."""
        nested = self.fields.get("translation")
        return self.fields | nested if isinstance(nested, dict) else self.fields

    def value(self, column: str) -> Any:
        """What stands under `column`, in any letter case; None if the row has nothing."""
        if column in (columns := self.columns):
            return columns[column]
        return next((x for name, x in columns.items() if same_name(name, column)), None)

    def text(self, column: str) -> str | None:
        value = self.value(column)
        if isinstance(value, Doubtful):
            raise InputError(
                f"{self.place}: `{column}` holds {value}, which is an error, a formula, or a "
                "number in a format that is not read. Type it as text."
            )
        if isinstance(value, int | float):
            return None if math.isnan(value) else json.dumps(value)  # pandas's empty cell is NaN
        if not isinstance(value, str | None):
            raise InputError(f"{self.place}: `{column}` must be text, but is {value!r}.")
        return value and require_readable_length(self.path, self.line, value)

    def required_text(self, column: str) -> str:
        if (value := self.text(column)) is None:
            present = ", ".join(name for name, x in self.columns.items() if x is not None)
            raise InputError(f"{self.place} has no `{column}`, only {present}.")
        return value


def same_name(header: str, column: str) -> bool:
    return header.strip().casefold() == column.casefold()


def find_header(lines: Sequence[Cells], score: HeaderScore) -> tuple[tuple[int, int], int]:
    """The rank and index of the likeliest header near the top. A rank of (0, 0) means none."""
    ranks = [
        (known, sum(bool(cell.strip()) for cell in cells)) if (known := score(cells)) else (0, 0)
        for _, cells in lines[:HEADER_SEARCH_ROWS]
    ]
    return (best := max(ranks, default=(0, 0))), ranks.index(best) if ranks else 0
