"""Reads a corpus: a folder of files named by language, or a table with a column a language."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from langdims_jax.data.downloads import locate
from langdims_jax.data.languages import find_language, language_code, language_key, language_name
from langdims_jax.data.tables import TABLE_SUFFIXES, Row, read_table
from langdims_jax.data.text import read_lines
from langdims_jax.errors import InputError

_DEFAULT_SPLITS = ("train", "dev")
# FLORES-200 has two files for each of fa and ak. The second is read only when it is named.
_SHARED_CODES = (("pes_Arab", "prs_Arab"), ("aka_Latn", "twi_Latn"))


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


def corpus_languages(corpus: str | os.PathLike[str], split: str | None = None) -> list[str]:
    """The languages of a corpus, as it names them."""
    path = locate(os.fspath(corpus))
    if path.is_dir():
        # "txt" and "dev" are language codes too, so look for files that differ in one part only.
        sets: dict[Path, list[str]] = {}
        for file in _text_files(path):
            for name, rest in _name_parts(file):
                if find_language(name) and (not split or _in_split(file, split)):
                    sets.setdefault(rest, []).append(name)
        names = max(sets.values(), key=len, default=[])
    else:
        rows = _read_rows(
            path, lambda cells: len(set(map(find_language, cells)) - {None}), "any language"
        )
        names = [name for name in rows[0].fields if find_language(name) and _has_words(rows, name)]
    if not names:
        raise InputError(f"{path} has no files or columns that are named by language.")
    return names


def _has_words(rows: Sequence[Row], column: str) -> bool:
    """Keeps a column of row labels, `id` or `no`, from passing as Indonesian or Norwegian."""
    cells = (str(row.fields.get(column) or "").strip() for row in rows)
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
    names = list(langs)
    required = [(language_key if any_name else language_code)(lang) for lang in names]
    codes = list(dict.fromkeys(required + [language_code(lang) for lang in optional]))
    if path.is_dir():
        found = _read_folder(path, _text_files(path, names), codes, split, preferred)
    else:
        found = _read_columns(path, codes)
    for code in required:
        if code not in found.lines:
            kind = f"file named like {code}.txt" if path.is_dir() else f"column named like {code}"
            where = f" in the split {split!r}" if split else ""
            raise InputError(f"{path} has no {language_name(code)}{where}: no {kind}.")
        if not found[code]:
            raise InputError(f"The corpus is empty: {found.origins[code]} has no sentences.")
    return found


def _read_folder(
    folder: Path,
    texts: Sequence[Path],
    codes: Sequence[str],
    split: str | None,
    preferred: Sequence[str],
) -> Corpus:
    # Each language's files, by what is left of their path without the language.
    named: dict[str, dict[Path, Path]] = {}
    for file in texts:
        if split and not _in_split(file, split):
            continue
        for name, rest in _name_parts(file):
            if (code := language_key(name)) not in codes:
                continue
            if (other := named.setdefault(code, {}).setdefault(rest, file)) != file:
                raise InputError(f"{folder}: {other} and {file} name one language.")
    # Files that belong together come first, so that train.en is never paired with test.fr.
    common = set.intersection(*map(set, named.values())) if named else set()
    chosen = {
        code: folder / _pick(folder, code, [files[rest] for rest in common or files], preferred)
        for code, files in named.items()
    }
    return Corpus(
        {code: read_lines(path) for code, path in chosen.items()},
        {code: str(path) for code, path in chosen.items()},
    )


def _name_parts(file: Path) -> Iterator[tuple[str, Path]]:
    parts = file.name.split(".")
    for part in parts:
        is_pair = "-" in part and set(part.split("-")) & set(parts)  # as in train.en-de.de
        if not is_pair:
            yield part, file.parent / ".".join(other for other in parts if other != part)


def _text_files(folder: Path, wanted: Sequence[str] = ()) -> list[Path]:
    """Visible files, as far as two folders down, where FLORES keeps them."""
    paths = (path for depth in range(3) for path in folder.glob("[!.]*/" * depth + "[!.]*"))
    texts = (path for path in paths if path.is_file() and path.suffix.lower() not in TABLE_SUFFIXES)
    files = sorted(path.relative_to(folder) for path in texts)
    for usual, other in _SHARED_CODES:
        is_other = other[:3] in (name.strip().casefold().partition("_")[0] for name in wanted)
        kept, hidden = (other, usual) if is_other else (usual, other)
        if any(kept in file.name for file in files):
            files = [file for file in files if hidden not in file.name]
    return files


def _in_split(file: Path, split: str) -> bool:
    return split.casefold() in re.split(r"[./]", file.as_posix().casefold())


def _pick(folder: Path, code: str, files: list[Path], preferred: Sequence[str]) -> Path:
    depth = min(len(file.parts) for file in files)
    files = [file for file in files if len(file.parts) == depth]
    for split in preferred:
        files = [file for file in files if _in_split(file, split)] or files
    if len(files) > 1:
        names = ", ".join(sorted(map(str, files)))
        raise InputError(
            f"{folder} has several {language_name(code)} files ({names}); name a split."
        )
    return files[0]


def _read_rows(path: Path, header_score: Callable[[Sequence[str]], int], wanted: str) -> list[Row]:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{path} is not a table ({', '.join(TABLE_SUFFIXES)}). For text files named by "
            "language, give their folder."
        )
    if not (rows := read_table(path, header_score, f"a column for {wanted}")):
        raise InputError(f"The corpus is empty: {path} has no rows.")
    return rows


def _read_columns(path: Path, codes: Sequence[str]) -> Corpus:
    rows = _read_rows(
        path,
        lambda cells: len(set(map(language_key, cells)).intersection(codes)),
        " or ".join(map(language_name, codes)),
    )
    columns: dict[str, str] = {}
    for name in dict.fromkeys(name for row in rows for name in row.fields):
        if (code := language_key(name)) not in codes:
            continue
        if columns.setdefault(code, name) != name:
            raise InputError(f"{path}: the columns {columns[code]} and {name} name one language.")
        labels = [find_language(row.text(name) or "") for row in rows[:20]]
        if all(labels) and code in labels:
            raise InputError(
                f"{path} labels rows by language; it needs a column for each language."
            )
    return Corpus(
        {code: [(row.text(name) or "").strip() for row in rows] for code, name in columns.items()},
        {code: f"{path}, column {name}" for code, name in columns.items()},
    )
