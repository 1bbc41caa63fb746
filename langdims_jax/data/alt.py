"""The Asian Language Treebank's parallel corpus (Riza et al. 2016), in its publisher's layout."""

import re
from collections.abc import Sequence
from pathlib import Path

from langdims_jax.data.corpus import Corpus
from langdims_jax.data.languages import language_key
from langdims_jax.data.text import read_lines
from langdims_jax.errors import InputError

_LINE = re.compile(r"(SNT\.[\w.-]+) *(?:\t(.*))?")


def alt_files(folder: Path) -> dict[str, Path]:
    """Each language's data_<lang>.txt; none if the folder is not ALT."""
    paths = [*folder.glob("data_*.txt"), *folder.glob("*/data_*.txt")] if folder.is_dir() else []
    # ALT writes Bengali as bg.
    return {
        language_key(x.stem.removeprefix("data_").replace("bg", "bn")): x for x in sorted(paths)
    }


def read_alt(folder: Path, langs: Sequence[str], split: str | None) -> Corpus:
    """Joins `SNT.<article>.<n><TAB>text` lines by id. URL-<split>.txt lists a split's articles."""
    files, keys = alt_files(folder), list(map(language_key, langs))
    if missing := [key for key in keys if key not in files]:
        raise InputError(f"{folder} has no data_{missing[0]}.txt.")
    texts = {key: dict(_sentences(files[key])) for key in keys}
    ids = list(dict.fromkeys(sentence for each in texts.values() for sentence in each))
    name = f"URL-{split or 'train'}.txt"
    if lists := [x for x in (folder / name, files[keys[0]].with_name(name)) if x.exists()]:
        articles = {line.split("\t")[0].rpartition(".")[2] for line in read_lines(lists[0])}
        ids = [sentence for sentence in ids if sentence.split(".")[1] in articles]
    elif split:
        raise InputError(f"{folder} has no {name}.")
    return Corpus(
        {key: [each.get(sentence, "") for sentence in ids] for key, each in texts.items()},
        {key: str(files[key]) for key in keys},
    )


def _sentences(path: Path) -> list[tuple[str, str]]:
    sentences = []
    for number, line in enumerate(read_lines(path), 1):
        if found := _LINE.fullmatch(line):
            sentences.append((found[1], (found[2] or "").strip()))
        elif line:
            raise InputError(
                f"{path}, line {number} is not an id like SNT.1.2, a tab and its text."
            )
    return sentences
