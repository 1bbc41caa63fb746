"""Reads TSV, CSV, xlsx and JSON Lines into rows. Cells of a sheet stay text, "NA" and "007" too."""

import contextlib
import csv
import io
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from langdims_jax.data.text import read_text, require_readable_length, require_readable_size
from langdims_jax.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", ".xlsx", *_JSON_SUFFIXES)
_HEADER_SEARCH_ROWS = 20
_HEAD = 200_000  # characters that hold those rows

_Grid = list[tuple[int, list[str]]]  # each row's line number and cells


class MissingHeader(InputError):
    """The table has none of the columns that were asked for."""


class Row(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def texts(self) -> dict[str, str]:
        """The fields that hold text, under their own names and in lower case."""
        texts = {name: value for name, value in self.fields.items() if isinstance(value, str)}
        return {name.casefold(): value for name, value in texts.items()} | texts

    def text(self, column: str) -> str | None:
        """The value under `column`, in any letter case; None if the row has none."""
        names = [name for name in self.fields if same_name(name, column)]
        value = self.fields[column if column in names else names[0]] if names else None
        if not isinstance(value, str | None):
            raise InputError(f"{self.place}: `{column}` must be text, but is {value!r}.")
        return value and require_readable_length(self.path, self.line, value)

    def required_text(self, column: str) -> str:
        if (value := self.text(column)) is None:
            present = ", ".join(name for name in self.fields if self.fields[name] is not None)
            raise InputError(f"{self.place} has no `{column}`, only {present}.")
        return value


def same_name(header: str, column: str) -> bool:
    return header.strip().casefold() == column.casefold()


def read_table(path: Path, header_score: Callable[[Sequence[str]], int], wanted: str) -> list[Row]:
    """The rows that are not blank.

    The header is the row near the top with the highest `header_score`, which counts the columns
    that the caller knows; so titles are skipped and the separator is found. `wanted` names those
    columns in the message when there are none.
    """
    if path.suffix.lower() in _JSON_SUFFIXES:
        return _json_rows(path)
    grids = _sheets(path) if path.suffix.lower() == ".xlsx" else _delimited(path, header_score)
    readings = [
        ((score, sum(bool(cell.strip()) for cell in cells)), grid[index:], fault)
        for grid, fault in grids
        for index, (_, cells) in enumerate(grid[:_HEADER_SEARCH_ROWS])
        if (score := header_score(cells))
    ]
    if not readings:
        raise MissingHeader(f"{path} has no header row with {wanted}.")
    # With one column every separator fits the header; then the right one is that which fits all.
    best = max(rank for rank, _, _ in readings)
    tied = [
        (grid, fault or _overflow(path, grid)) for rank, grid, fault in readings if rank == best
    ]
    grid, fault = min(tied, key=lambda reading: bool(reading[1]))
    if fault:
        raise InputError(fault)
    return _named_rows(path, grid)


def _json_rows(path: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            json.dumps(fields, ensure_ascii=False).encode()  # refuses half a surrogate pair
        except ValueError as error:
            raise InputError(f"{path}, line {number}: not a line of JSON ({error}).") from error
        if not isinstance(fields, dict):
            raise InputError(f"{path}, line {number}: each line must be one JSON object.")
        rows.append(Row(path, number, fields))
    return rows


def _named_rows(path: Path, grid: _Grid) -> list[Row]:
    (header_line, header), *body = grid
    names = [name.strip() for name in header]
    folded = [name.casefold() for name in names if name]
    if repeated := {name for name in folded if folded.count(name) > 1}:
        raise InputError(f"{path}, line {header_line}: two columns are named {repeated.pop()!r}.")
    padded = ((line, zip(names, cells + [""] * len(names), strict=False)) for line, cells in body)
    return [Row(path, line, {name: cell for name, cell in row if name}) for line, row in padded]


def _overflow(path: Path, grid: _Grid) -> str | None:
    columns = len(grid[0][1])
    for line, cells in grid:
        if "".join(cells[columns:]).strip():
            return (
                f"{path}, line {line}: {len(cells)} cells under {columns} columns. "
                "Put quotes around text that holds the separator."
            )
    return None


def _delimited(
    path: Path, header_score: Callable[[Sequence[str]], int]
) -> Iterator[tuple[_Grid, str | None]]:
    """The file as each separator splits it, and what is wrong with that reading."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for separator in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        if len(text) > _HEAD:  # reading a large file in every way would take four times as long
            heads = (_split(path, text[:_HEAD], separator, quoted)[0] for quoted in (True, False))
            if not any(
                header_score(row) for head in heads for _, row in head[:_HEADER_SEARCH_ROWS]
            ):
                continue
        grid, fault = _split(path, text, separator, quoted=True)
        # Spreadsheets quote a TSV's cells, but in corpora a quotation mark is just text.
        swallowed = any("\t" in cell and "\n" in cell for _, cells in grid for cell in cells)
        if separator == "\t" and (fault or swallowed):
            grid, fault = _split(path, text, separator, quoted=False)
        yield grid, fault


def _split(path: Path, text: str, separator: str, quoted: bool) -> tuple[_Grid, str | None]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quotechar='"' if quoted else None,
        skipinitialspace=True,
        strict=True,
    )
    grid: _Grid = []
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                grid.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        return grid, f"{path}, line {line}: a quotation mark is out of place ({error})."
    return grid, None


def _sheets(path: Path) -> list[tuple[_Grid, None]]:
    import openpyxl  # slow to import, and rarely needed

    try:
        with zipfile.ZipFile(path) as archive:
            require_readable_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with contextlib.closing(book):
            return [(_cells(sheet), None) for sheet in book.worksheets]
    except (OSError, KeyError, SyntaxError, zipfile.BadZipFile) as error:  # XML's is a SyntaxError
        raise InputError(f"Cannot read {path} as an xlsx workbook: {error}") from error


def _cells(sheet: Any) -> _Grid:
    sheet.reset_dimensions()  # the stated size may be wrong, or reach a far, empty cell
    rows = (["" if cell is None else str(cell) for cell in row] for row in sheet.values)
    grid = [(line, cells) for line, cells in enumerate(rows, 1) if "".join(cells).strip()]
    # A row ends at its last cell, but a column without a name must not count as an overflow.
    width = max((len(cells) for _, cells in grid), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in grid]
