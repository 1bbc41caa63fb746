"""Reads an xlsx workbook's visible sheets, with each cell as it is shown."""

import contextlib
import decimal
import re
import zipfile
from pathlib import Path
from typing import Any

from langdims_jax.data.rows import Cells, Doubtful
from langdims_jax.data.text import require_readable_size
from langdims_jax.errors import InputError

_NUMBER_FORMAT = re.compile(r"(?P<commas>#,##)?(?P<whole>0+)(\.(?P<decimals>0+))?(?P<percent>%)?")


def read_sheets(path: Path) -> dict[str, list[Cells]]:
    """Each sheet's lines that are not blank."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_readable_size(path, sum(member.file_size for member in archive.infolist()))
        sheets = _read(path, computed=False)
        if any(_is_formula(x) for rows in sheets.values() for row in rows for x in row):
            for name, rows in _read(path, computed=True).items():
                for typed, results in zip(sheets[name], rows, strict=True):
                    typed[:] = map(_with_result, typed, results, strict=True)
    except (OSError, KeyError, SyntaxError, zipfile.BadZipFile) as error:  # XML's is a SyntaxError
        raise InputError(f"Cannot read {path} as an xlsx workbook: {error}") from error
    return {
        name: [(line, [x or "" for x in row]) for line, row in enumerate(rows, 1) if _has_text(row)]
        for name, rows in sheets.items()
    }


def _read(path: Path, computed: bool) -> dict[str, list[list[str | None]]]:
    import openpyxl  # slow to import, and rarely needed

    with contextlib.closing(openpyxl.load_workbook(path, True, data_only=computed)) as book:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in visible:
            sheet.reset_dimensions()  # the stated size may be wrong, or reach a far, empty cell
        return {sheet.title: [list(map(_shown, row)) for row in sheet.rows] for sheet in visible}


def _shown(cell: Any) -> str | None:
    from openpyxl.utils.escape import unescape

    if (value := cell.value) is None:
        return "" if cell.data_type == "str" else None  # a formula that gives no text
    if cell.data_type == "f":
        return Doubtful(value if isinstance(value, str) else "=")
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _formatted(value, cell.number_format)
    return Doubtful(value)  # how a date is shown depends on the reader's locale


def _formatted(value: float, pattern: str) -> str:
    if pattern.casefold() in ("general", "@"):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if not (found := _NUMBER_FORMAT.fullmatch(pattern)):
        return Doubtful(value)
    places, percent = len(found["decimals"] or ""), found["percent"] or ""
    number = abs(decimal.Decimal(repr(value))) * (100 if percent else 1)
    width = len(found["whole"]) + places + bool(places)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return (
            f"{'-' * (value < 0)}{number:0{width}{',' * bool(found['commas'])}.{places}f}{percent}"
        )


def _is_formula(cell: str | None) -> bool:
    return isinstance(cell, Doubtful) and cell.startswith("=")


def _with_result(typed: str | None, result: str | None) -> str | None:
    """A program that writes a workbook stores no results, and then the formula stays in doubt."""
    return typed if result is None else result


def _has_text(row: list[str | None]) -> bool:
    return any(cell and cell.strip() for cell in row)
