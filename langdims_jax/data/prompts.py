"""Reads prompts: a text file with one a line, or a table with a `prompt` column."""

from collections.abc import Sequence
from pathlib import Path

from langdims_jax.data.languages import language_code
from langdims_jax.data.tables import TABLE_SUFFIXES, Row, read_table, same_name
from langdims_jax.data.text import read_lines
from langdims_jax.errors import InputError


def read_prompts(path: Path, columns: Sequence[str] = ("prompt",)) -> list[Row]:
    """The rows of a table with one of `columns`. A text file's lines go under the first."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_columns(path, columns)
    else:
        lines = enumerate(read_lines(path), 1)
        rows = [Row(path, number, {columns[0]: line}) for number, line in lines if line]
    if not rows:
        raise InputError(f"{path} is empty: it has no prompts.")
    return rows


def read_columns(path: Path, columns: Sequence[str]) -> list[Row]:
    return read_table(
        path,
        lambda cells: sum(same_name(cell, column) for cell in cells for column in columns),
        wanted=" or ".join(f"`{column}`" for column in columns),
    )


def row_language(row: Row) -> str | None:
    """The code of the row's `lang`, if it has one."""
    name = (row.text("lang") or "").strip()
    try:
        return language_code(name) if name else None
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error
