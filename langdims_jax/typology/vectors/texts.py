"""The sentences of each language that get vectors."""

import collections
import logging
import os
from collections.abc import Container, Iterable
from typing import NamedTuple

from langdims_jax.data.corpus import Corpus, corpus_languages, read_corpus
from langdims_jax.data.languages import language_code
from langdims_jax.errors import InputError, require_range
from langdims_jax.store.identity import digest

PREFERRED_SPLITS = ("devtest", "test", "dev")
_log = logging.getLogger(__name__)


class Text(NamedTuple):
    """One language's sentences."""

    name: str  # as the user or the corpus writes it
    sentences: list[str]
    origin: str
    lines: list[int]  # where each stands in the origin, from 1


def read_texts(
    corpus: str | os.PathLike[str] | Corpus,
    langs: Iterable[str] | None,
    split: str | None = None,
    parallel: bool = False,
    limit: int | None = None,
    stored: Container[str] = (),
) -> list[Text]:
    """The first `limit` sentences of `langs`, or of every language in the corpus.

    A few lines that are blank in other languages are left out too, so that separate runs align.
    That is not done to sentences whose digest is among the `stored` ones.
    """
    if limit is not None:
        require_range("sentences", limit, 1)
    gaps = {} if langs is None else _small_gaps(corpus, split)
    langs = _languages(corpus, split) if langs is None else langs
    names = [langs] if isinstance(langs, str) else [name.strip() for name in langs]
    named: dict[str, str] = {}
    for name in names:
        if (other := named.setdefault(language_code(name), name)) != name:
            raise InputError(f"{other} and {name} name one language; choose the languages to use.")
    if not named:
        raise InputError("Give at least one language.")
    if not isinstance(corpus, Corpus):
        corpus = read_corpus(corpus, named.values(), split=split, preferred=PREFERRED_SPLITS)
    if missing := [name for code, name in named.items() if not corpus.has(code)]:
        raise InputError(f"The corpus has no {', '.join(missing)}.")
    rows = corpus.rows(list(named), parallel)
    if not any(digest([corpus.lines[x][n] for n in rows[x][:limit]]) in stored for x in named):
        rows = {
            x: [n for n in rows[x] if n not in gaps.get(len(corpus.lines[x]), ())] for x in named
        }
    if blank := max(len(corpus.lines[code]) - len(rows[code]) for code in named):
        _log.info("Left out %d lines that are blank in some language.", blank)
    return [
        Text(
            name,
            [corpus.lines[code][row] for row in rows[code][:limit]],
            corpus.origins.get(code, name),
            [row + 1 for row in rows[code][:limit]],
        )
        for code, name in named.items()
    ]


def _languages(corpus: str | os.PathLike[str] | Corpus, split: str | None) -> Iterable[str]:
    if isinstance(corpus, Corpus):
        return corpus.lines
    return corpus_languages(corpus, split, PREFERRED_SPLITS)


def _small_gaps(corpus: str | os.PathLike[str] | Corpus, split: str | None) -> dict[int, set[int]]:
    """For each length of file, the lines that some language lacks, unless they are many."""
    if not isinstance(corpus, Corpus):
        try:
            corpus = read_corpus(
                corpus,
                [],
                optional=_languages(corpus, split),
                split=split,
                preferred=PREFERRED_SPLITS,
            )
        except InputError:  # it is reported if it is about a language that is wanted
            return {}
    gaps: dict[int, set[int]] = collections.defaultdict(set)
    for lines in corpus.lines.values():
        gaps[len(lines)] |= {n for n, line in enumerate(lines) if not line.strip()}
    return {size: blank for size, blank in gaps.items() if len(blank) <= max(2, size / 10) < size}
