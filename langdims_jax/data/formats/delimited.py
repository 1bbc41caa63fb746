"""Reads CSV and TSV files. The separator is the one under which the header makes most sense."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from langdims_jax.data.rows import Cells, HeaderScore, find_header
from langdims_jax.data.text import LARGEST_FILE, kind_of, table_lines
from langdims_jax.errors import InputError

_HEAD = 500  # lines that hold the header
_UNSPLIT = "\x1f"  # for a single column, in which every separator is text


def read_delimited(path: Path, score: HeaderScore) -> Iterator[Cells]:
    """The lines that are not blank, from the header on; none if there is no header."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    head = list(itertools.islice(table_lines(path), _HEAD))
    separators = {".csv": ",;\t|", ".tsv": "\t,;|"}.get(kind_of(path), "\t")
    readings = [
        (rank, separator, lines[index])
        for separator, quoted in [*((each, True) for each in separators), ("\t", False)]
        for lines in [list(_split(path, head, separator, quoted, strict=False))]
        for rank, index in [find_header(lines, score)]
        if any(rank)
    ]
    if not readings:
        return
    _, separator, (first, header) = max(readings, key=lambda reading: reading[0])
    has_tabs, separator = separator == "\t", separator if header[1:] else _UNSPLIT

    def body(quoted: bool) -> Iterator[Cells]:
        lines = itertools.islice(table_lines(path), first - 1, None)
        return _split(path, lines, separator, quoted, first=first)

    for line, cells in body(not has_tabs or _is_quoted(path, body(True), body(False), len(header))):
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                "Put quotes around text that holds the separator."
            )
        yield line, cells


def _is_quoted(path: Path, quoted: Iterable[Cells], plain: Iterable[Cells], width: int) -> bool:
    """Spreadsheets quote a TSV's cells, but in corpora a quotation mark is just text."""
    if not any('"' in line for line in table_lines(path)):
        return False
    spanning, quoted_fits = None, True
    try:
        for line, cells in quoted:
            quoted_fits &= len(cells) == width
            if not spanning and any("\n" in x or (width > 1 and "\t" in x) for x in cells):
                spanning = line
    except InputError:
        return False
    if not spanning:  # a spreadsheet would have quoted any cell that holds a mark
        return not any('"' in x[1:] and x[0] != '"' for _, cells in plain for x in cells)
    plain_fits = all(len(cells) == width for _, cells in plain)
    if plain_fits == quoted_fits and not (plain_fits and width > 1):
        raise InputError(
            f"{path}, line {spanning}: a quotation closes in a later cell or line, so it is "
            "unclear where the rows end. Save the table as CSV, xlsx or JSON Lines."
        )
    return not plain_fits


def _split(
    path: Path,
    lines: Iterable[str],
    separator: str,
    quoted: bool,
    strict: bool = True,
    first: int = 1,
) -> Iterator[Cells]:
    quote = '"' if quoted else None
    reader = csv.reader(
        lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict
    )
    line = first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quotation mark is out of place ({error})."
        ) from error
