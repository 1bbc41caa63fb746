"""Reads a corpus: a folder of files named by language, or a table with a column a language."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from langdims_jax.data import folders
from langdims_jax.data.downloads import locate
from langdims_jax.data.languages import (
    ENGLISH,
    closest_names,
    find_language,
    is_language,
    language_code,
    language_key,
    language_name,
)
from langdims_jax.data.prompts import read_columns
from langdims_jax.data.rows import HeaderScore, Row
from langdims_jax.data.tables import TABLE_KINDS, MissingHeader, is_table, read_table
from langdims_jax.data.text import read_lines, stream_lines
from langdims_jax.errors import InputError
from langdims_jax.store.identity import digest

_DEFAULT_SPLITS = ("train", "dev")
_TEXT_COLUMNS = ("text", "sentence")  # of a table that holds one language, as in FLORES+
_GLANCE = 100  # rows that show what a file holds


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Each language's lines, by language code. A blank line stays, so that alignment holds."""

    lines: Mapping[str, Sequence[str]]
    origins: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __getitem__(self, lang: str) -> list[str]:
        """A language's sentences, without the blank lines."""
        return [line for line in self.lines[language_key(lang)] if line.strip()]

    def has(self, code: str) -> bool:
        return any(line.strip() for line in self.lines.get(code, ()))

    def digest(self) -> str:
        return digest({code: list(lines) for code, lines in self.lines.items()})

    def pairs(self, source: str, target: str) -> list[tuple[str, str]]:
        """The aligned sentences of two languages, where both have text."""
        first, second = codes = language_key(source), language_key(target)
        self.require_aligned(codes, " If they are not translations, use the monolingual setting.")
        aligned = zip(self.lines[first], self.lines[second], strict=True)
        return [(a, b) for a, b in aligned if a.strip() and b.strip()]

    def rows(self, codes: Sequence[str], parallel: bool) -> dict[str, list[int]]:
        """The indices of each language's sentences.

        In files of one length, a line that is blank in any is left out of all, so that they stay
        aligned. Other files are refused if they must be `parallel`.
        """
        if parallel:
            self.require_aligned(codes)
        kept = {c: [n for n, line in enumerate(self.lines[c]) if line.strip()] for c in codes}
        if len({len(self.lines[code]) for code in codes}) > 1:
            return kept
        common = sorted(set.intersection(*map(set, kept.values())))
        if not common:
            raise InputError("No line of the corpus has text in all of the languages.")
        return dict.fromkeys(codes, common)

    def require_aligned(self, codes: Sequence[str], advice: str = "") -> None:
        first = codes[0]
        for code in codes:
            if len(self.lines[code]) != len(self.lines[first]):
                sizes = (
                    f"{self.origins.get(c, c)} has {len(self.lines[c])} lines"
                    for c in (first, code)
                )
                raise InputError(
                    f"Parallel files must be of equal length, but {' and '.join(sizes)}.{advice}"
                )


def corpus_languages(
    corpus: str | os.PathLike[str],
    split: str | None = None,
    preferred: Sequence[str] = _DEFAULT_SPLITS,
) -> list[str]:
    """The languages of a corpus, as it names them. Of a language's varieties, the plain one."""
    path = locate(os.fspath(corpus))
    tables, names = [path], []
    if path.is_dir():
        listed = (folders.visible_files(path, split, kind) for kind in (False, True))
        names = max(map(folders.file_languages, listed), key=len)
        tables = [] if names[1:] else folders.split_tables(path, split, preferred)
    for table in tables[:1]:
        found = _read_rows(
            table,
            lambda cells: len(set(map(language_key, filter(is_language, cells)))),
            "any language",
        )
        rows = list(itertools.islice(found, _GLANCE))
        columns = dict.fromkeys(name for row in rows for name in row.columns)
        names = [x for x in columns if is_language(x) and _has_words(rows, x)] or names
    if not names:
        raise InputError(f"{path} has no files or columns that are named by language.")
    return [name for name in names if name in closest_names(language_code(name), names)]


def _has_words(rows: Sequence[Row], column: str) -> bool:
    """Keeps a column of row labels, `id` or `no`, from passing as Indonesian or Norwegian."""
    cells = (str(row.columns.get(column) or "").strip() for row in rows)
    return any(cell and not re.fullmatch(r"[!-~]*\d[!-~]*", cell) for cell in cells)


def read_corpus(
    corpus: str | os.PathLike[str],
    langs: Iterable[str],
    *,
    optional: Iterable[str] = (),
    split: str | None = None,
    preferred: Sequence[str] = _DEFAULT_SPLITS,
    any_name: bool = False,
) -> Corpus:
    """Reads `langs`, and those of `optional` that the corpus has.

    Args:
        corpus: a folder, a table, "sample", "flores101" or "flores200".
        split: which files to take where a language has several, such as "devtest".
        preferred: without a `split`, the first of these that there is.
        any_name: take names that are no known language as they are.
    """
    path = locate(os.fspath(corpus))
    required = {(language_key if any_name else language_code)(lang): lang for lang in langs}
    wanted = required | {code: x for x in optional if (code := language_code(x)) not in required}
    if path.is_dir():
        found = _read_folder(path, wanted, split, preferred)
    else:
        found = _read_tatoeba(path) or _read_columns([path], wanted)
    for code in required:
        if code not in found.lines:
            kind = f"file named like {code}.txt" if path.is_dir() else f"column named like {code}"
            where = f" in the split {split!r}" if split else ""
            raise InputError(f"{path} has no {language_name(code)}{where}: no {kind}.")
        if not found.has(code):
            raise InputError(f"The corpus is empty: {found.origins[code]} has no sentences.")
    return found


def _read_folder(
    folder: Path, wanted: Mapping[str, str], split: str | None, preferred: Sequence[str]
) -> Corpus:
    def files(tables: bool) -> dict[str, Path]:
        listed = folders.visible_files(folder, split, tables)
        return folders.language_files(folder, listed, wanted, preferred)

    if chosen := files(tables=False):
        if len(chosen) == 1 and (pairs := _read_tatoeba(*chosen.values())):
            return pairs
        lines = {code: _read_sentences(path) for code, path in chosen.items()}
    elif (chosen := files(tables=True)) and (found := _read_text_columns(chosen)):
        lines = found
    else:
        return _read_columns(folders.split_tables(folder, split, preferred), wanted)
    return Corpus(lines, {code: str(path) for code, path in chosen.items()})


def _read_sentences(path: Path) -> list[str]:
    lines = read_lines(path)
    head = list(itertools.islice(filter(None, lines), _GLANCE))
    if 2 * sum("\t" in line for line in head) > len(head):
        raise InputError(
            f"{path} has columns, not a sentence a line. Name their languages in a first row, "
            "and give that file itself as the corpus."
        )
    return lines


def _read_tatoeba(path: Path) -> Corpus | None:
    """As in fra.txt, whose lines are English, French and the credit, between tabs."""
    name = path.name.partition(".")[0]
    if is_table(path) or not is_language(name):
        return None
    if not re.match(r"[^\t]+\t[^\t]+\tCC", next(stream_lines(path), "")):
        return None
    rows = [line.split("\t") + [""] for line in read_lines(path)]
    codes = ENGLISH, language_code(name)
    lines = {code: [row[side].strip() for row in rows] for side, code in enumerate(codes)}
    return Corpus(lines, dict.fromkeys(codes, str(path)))


def _read_text_columns(tables: Mapping[str, Path]) -> dict[str, list[str]] | None:
    """A table for each language. Rows with the same ids are aligned by them."""
    lines, first_ids = {}, None
    for code, path in tables.items():
        try:
            rows = read_columns(path, _TEXT_COLUMNS)
        except MissingHeader:
            return None
        if not rows or not (named := [x for x in _TEXT_COLUMNS if rows[0].value(x) is not None]):
            return None
        texts, ids = (
            [(row.text(named[0]) or "").strip() for row in rows],
            [x.text("id") for x in rows],
        )
        first_ids, by_id = first_ids or ids, dict(zip(ids, texts, strict=True))
        is_keyed = len(by_id) == len(rows) == len(first_ids) and by_id.keys() == set(first_ids)
        lines[code] = [by_id[key] for key in first_ids] if is_keyed else texts
    return lines


def _read_rows(path: Path, header_score: HeaderScore, wanted: str) -> Iterator[Row]:
    try:
        rows = read_table(path, header_score, f"a column for {wanted}")
    except MissingHeader as error:
        if is_table(path):
            raise
        raise InputError(
            f"{path} is not a table ({', '.join(TABLE_KINDS)}) with a column for {wanted}. If it "
            "has columns, name their languages in a first row. If it has a sentence a line, give "
            "the folder that holds a file for each language."
        ) from error
    if not (first := next(rows, None)):
        raise InputError(f"The corpus is empty: {path} has no rows.")
    return itertools.chain([first], rows)


def _read_columns(paths: Sequence[Path], wanted: Mapping[str, str]) -> Corpus:
    """Only the wanted columns are kept, so memory holds little more than their text."""

    def columns_of(names: Sequence[str]) -> dict[str, list[str]]:
        return {code: found for code, x in wanted.items() if (found := closest_names(x, names))}

    described = " or ".join(map(language_name, wanted))
    lines: dict[str, list[str]] = {}  # by column
    layouts: dict[tuple[str, ...], list[str]] = {}
    count = 0
    for path in paths:
        for row in _read_rows(path, lambda cells: len(columns_of(cells)), described):
            if (names := tuple(row.columns)) not in layouts:
                layouts[names] = list(itertools.chain(*columns_of(names).values()))
                lines = {name: [""] * count for name in layouts[names]} | lines
            for name, column in lines.items():
                column.append((row.text(name) or "").strip() if name in layouts[names] else "")
            count += 1

    found, origins = {}, {}
    for code, chosen in columns_of(list(lines)).items():
        # Rows may differ in how they name a column, as long as none has both.
        if both := next((x for own in layouts if len(x := sorted({*chosen} & {*own})) > 1), None):
            raise InputError(
                f"{paths[0]}: the columns {' and '.join(both[::-1])} name one language."
            )
        found[code] = list(map("".join, zip(*(lines[name] for name in chosen), strict=True)))
        origins[code] = f"{paths[0]}, column {chosen[0]}"
    for code, column in found.items():
        if all(labels := [find_language(text) for text in column[:20]]) and code in labels:
            raise InputError(
                f"{paths[0]} labels rows by language; it needs a column for each language."
            )
    return Corpus(found, origins)
