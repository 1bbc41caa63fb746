"""Reads a table of any format into rows. Cells of a sheet stay text, "NA" and "007" too."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from langdims_jax.data.formats import records
from langdims_jax.data.formats.delimited import read_delimited
from langdims_jax.data.formats.workbooks import read_sheets
from langdims_jax.data.rows import Cells, Doubtful, HeaderScore, Row, find_header
from langdims_jax.data.text import kind_of
from langdims_jax.errors import InputError

_RECORDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), records.read_json),
    ".parquet": records.read_parquet,
    ".tmx": records.read_tmx,
}
TABLE_KINDS = (".tsv", ".csv", ".xlsx", *_RECORDS)
_SPREADSHEET_ERRORS = frozenset(
    ("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!")
)


class MissingHeader(InputError):
    """The table has none of the columns that were asked for."""


def is_table(path: Path) -> bool:
    return kind_of(path) in TABLE_KINDS


def read_table(path: Path, header_score: HeaderScore, wanted: str) -> Iterator[Row]:
    """The rows that are not blank. A file of no known kind is read as tab-separated.

    The header is the row near the top with the highest `header_score`, which counts the columns
    that the caller knows; so titles are skipped and the separator is found. `wanted` names those
    columns in the message when there are none.
    """
    if read := _RECORDS.get(kind_of(path)):
        return read(path)
    if kind_of(path) == ".xlsx":
        sheets = _best_sheets(path, header_score)
    else:
        lines = read_delimited(path, header_score)
        sheets = {"": itertools.chain([header], lines)} if (header := next(lines, None)) else {}
    if not sheets:
        raise MissingHeader(f"{path} has no header row with {wanted}.")
    named = (_named(path, lines, name * (len(sheets) > 1)) for name, lines in sheets.items())
    return itertools.chain.from_iterable(named)


def _best_sheets(path: Path, score: HeaderScore) -> dict[str, Iterable[Cells]]:
    """All that have as many of the wanted columns as any, each from its header on."""
    sheets = read_sheets(path)
    headers = {name: find_header(lines, score) for name, lines in sheets.items()}
    best = max((known for (known, _), _ in headers.values()), default=0)
    return {
        name: sheets[name][at:] for name, ((known, _), at) in headers.items() if known == best > 0
    }


def _named(path: Path, lines: Iterable[Cells], sheet: str) -> Iterator[Row]:
    """The header may come again, in any order, where tables were pasted under each other."""
    names: list[str] = []
    spelling: dict[str, str] = {}
    for line, cells in lines:
        if not names or cells[0].strip().casefold() in spelling or not cells[0]:
            folded = [cell.strip().casefold() for cell in cells]
            if repeated := [x for x in folded if not names and x and folded.count(x) > 1]:
                raise InputError(f"{path}, line {line}: two columns are named {repeated[0]!r}.")
            spelling = spelling or {
                x: cell.strip() for x, cell in zip(folded, cells, strict=True) if x
            }
            if sorted(filter(None, folded)) == sorted(spelling):
                names = [spelling.get(x, "") for x in folded]
                continue
        if not _SPREADSHEET_ERRORS.isdisjoint(cells):
            cells = [Doubtful(x) if x in _SPREADSHEET_ERRORS else x for x in cells]
        padded = zip(names, cells + [""] * len(names), strict=False)
        yield Row(path, line, {name: cell for name, cell in padded if name}, sheet)
