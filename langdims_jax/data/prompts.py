"""Reads prompts: a text file with one a line, or a table with a `prompt` column."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from langdims_jax.data.conversations import AnyPrompt, as_prompt, from_cell
from langdims_jax.data.gold import question_prompt
from langdims_jax.data.languages import AUTO_LANG, closest_names, is_auto, language_code
from langdims_jax.data.rows import HEADER_SEARCH_ROWS, HeaderScore, Row, same_name
from langdims_jax.data.tables import is_table, read_table
from langdims_jax.data.text import read_lines, stream_lines
from langdims_jax.errors import InputError


def read_prompts(
    path: Path, columns: Sequence[str] = ("prompt",), lang: str | None = None
) -> list[Row]:
    """The rows of a table with one of `columns`, or with a column named for `lang`. A text file's
    lines go under the first."""
    if is_table(path) or has_header(path, columns, lang):
        rows = read_columns(path, columns, lang)
    else:
        lines = enumerate(read_lines(path), 1)
        rows = [Row(path, number, {columns[0]: line}) for number, line in lines if line]
    if not rows:
        raise InputError(f"{path} is empty: it has no prompts.")
    return rows


def has_header(path: Path, columns: Sequence[str], lang: str | None = None) -> bool:
    """Whether a text file is a sheet, as a spreadsheet saves one with tabs."""
    head = itertools.islice(filter(str.strip, stream_lines(path)), HEADER_SEARCH_ROWS)
    rows = [[cell.strip('"\n') for cell in line.split("\t")] for line in head]
    is_named = bool(rows) and _score(columns, None)(rows[0]) > 0
    return is_named or any(_score(columns, lang)(cells) for cells in rows if cells[1:])


def read_columns(path: Path, columns: Sequence[str], lang: str | None = None) -> list[Row]:
    wanted = " or ".join(f"`{column}`" for column in (*columns, lang) if column)
    return list(read_table(path, _score(columns, lang), wanted))


def row_prompt(row: Row, column: str, with_system: bool) -> AnyPrompt:
    """Under `column`; or else the row's `messages`, or its `question` after any `context`."""
    system, messages = row.text("system") if with_system else None, row.value("messages")
    if not (text := row.text(column)) and not messages:
        text = question_prompt(row) or row.required_text(column)
    try:
        if text is not None and not text.strip() and not messages:
            raise InputError(f"the {column} is empty.")
        return as_prompt(text or from_cell(messages), system and system.strip())
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error


def row_language(row: Row, may_be_auto: bool = False) -> str | None:
    """The code of the row's `lang`, if it has one."""
    name = (row.text("lang") or "").strip()
    if may_be_auto and is_auto(name):
        return AUTO_LANG
    try:
        return language_code(name) if name else None
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error


def _score(columns: Sequence[str], lang: str | None) -> HeaderScore:
    def score(cells: Sequence[str]) -> int:
        named = sum(same_name(cell, column) for cell in cells for column in columns)
        return named + bool(lang and closest_names(lang, cells))

    return score
