"""Finds a corpus's files in a folder: one for each language, or the tables of a split."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from langdims_jax.data.languages import closest_names, is_language, language_name
from langdims_jax.data.tables import is_table
from langdims_jax.errors import InputError

_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?")
_SPLITS = ("train", "dev", "valid", "validation", "devtest", "test")


def visible_files(folder: Path, split: str | None, tables: bool) -> list[Path]:
    """Tables, or else the other files, as far as two folders down, where FLORES keeps them."""
    paths = (path for depth in range(3) for path in folder.glob("[!.]*/" * depth + "[!.]*"))
    files = (x.relative_to(folder) for x in paths if x.is_file() and is_table(x) == tables)
    return sorted(file for file in files if not split or _in_split(file, split))


def language_files(
    folder: Path, files: Sequence[Path], wanted: Mapping[str, str], preferred: Sequence[str]
) -> dict[str, Path]:
    """The file of each language that has one. `wanted` has the user's name for each code."""
    parts = [(name, rest, file) for file in files for name, rest in _name_parts(file)]
    # Each language's files, by what is left of their path without the language.
    named: dict[str, dict[Path, Path]] = {}
    for code, asked in wanted.items():
        names = closest_names(asked, {name for name, _, _ in parts})
        for _, rest, file in (part for part in parts if part[0] in names):
            if (other := named.setdefault(code, {}).setdefault(rest, file)) != file:
                raise InputError(f"{folder}: {other} and {file} name one language.")
    # Files that belong together come first, so that train.en is never paired with test.fr.
    common = set.intersection(*map(set, named.values())) if named else set()
    return {
        code: folder
        / _pick(folder, f"{language_name(code)} files", [own[x] for x in common or own], preferred)
        for code, own in named.items()
    }


def file_languages(files: Sequence[Path]) -> list[str]:
    """The names in the largest set of files that differ only in their language."""
    sets: dict[Path, list[str]] = {}
    for file in files:
        for name, rest in _name_parts(file):
            if is_language(name):
                sets.setdefault(rest, []).append(name)
    return max(sets.values(), key=len, default=[])


def split_tables(folder: Path, split: str | None, preferred: Sequence[str]) -> list[Path]:
    """The table of a split, or its shards. A folder's only table needs no such name."""
    shards: dict[Path, list[Path]] = {}
    for file in visible_files(folder, split, tables=True):
        if not file.name.endswith(".meta.json"):
            shards.setdefault(file.with_name(_SHARD.sub("", file.name)), []).append(folder / file)
    names = [x for x in shards if split or any(_in_split(x, each) for each in _SPLITS)]
    names = names or (list(shards) if len(shards) == 1 else [])
    return shards[_pick(folder, "tables", names, preferred)] if names else []


def _name_parts(file: Path) -> Iterator[tuple[str, Path]]:
    parts = file.name.split(".")
    for part in parts:
        is_pair = "-" in part and set(part.split("-")) & set(parts)  # as in train.en-de.de
        if not is_pair:
            yield part, file.parent / ".".join(other for other in parts if other != part)


def _in_split(file: Path, split: str) -> bool:
    return bool(re.search(rf"(^|[./_-]){re.escape(split)}($|[./_-])", file.as_posix(), re.I))


def _pick(folder: Path, kind: str, files: list[Path], preferred: Sequence[str]) -> Path:
    depth = min(len(file.parts) for file in files)
    files = [file for file in files if len(file.parts) == depth]
    for split in preferred:
        files = [file for file in files if _in_split(file, split)] or files
    if len(files) > 1:
        names = ", ".join(sorted(map(str, files)))
        raise InputError(f"{folder} has several {kind} ({names}); name a split.")
    return files[0]
