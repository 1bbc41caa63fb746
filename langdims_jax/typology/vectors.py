"""A folder of sentence vectors: `<lang>.npy`, and beside it the record of how it was made."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from langdims_jax.data.corpus import Corpus, corpus_languages, read_corpus
from langdims_jax.data.languages import find_language, language_code
from langdims_jax.errors import InputError, require_range
from langdims_jax.models.loading.language_tags import MissingLanguage
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.runtime.states import embedding
from langdims_jax.runtime.states.encoder_model import AnyModel
from langdims_jax.runtime.states.pooling import MEAN, Pooling
from langdims_jax.store.files import Fields, has_content, open_array, open_atomically
from langdims_jax.store.identity import digest
from langdims_jax.store.record import Record, exclusive, peek, record_path

PREFERRED_SPLITS = ("devtest", "test", "dev")
_WRITERS = 4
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


def stored_sentences(folder: Path) -> set[str]:
    records = (peek(record_path(path)) for path in folder.glob("*.npy"))
    return {record.get("settings", {}).get("sentences") for record in records}


def aligned_rows(paths: Sequence[Path], sizes: Sequence[int]) -> list[list[int] | slice]:
    """The rows of each file that hold the same corpus lines, if they skipped different ones."""
    skipped = [peek(record_path(path)).get("skipped_lines") for path in paths]
    if None in skipped or all(each == skipped[0] for each in skipped):
        return [slice(None)] * len(paths)
    lines = [
        np.setdiff1d(np.arange(size + len(gaps or ())) + 1, gaps or ())
        for gaps, size in zip(skipped, sizes, strict=True)
    ]
    common = functools.reduce(np.intersect1d, lines)
    _log.info("The files skipped different lines, so the %d that both have are used.", len(common))
    return [np.searchsorted(each, common).tolist() for each in lines]


class VectorFolder:
    """Makes the vectors that a folder lacks, and refuses a folder that holds other ones."""

    def __init__(
        self, folder: Path, model: AnyModel, pooling: Pooling, about: Fields | None = None
    ) -> None:
        self._folder, self._model = folder, model
        self._pooling = embedding.pooling_for(model, pooling)
        self.identity = model.identify(dataclasses.asdict(self._pooling), about)
        self._reused: dict[Path, Text] = {}
        self._waiting: dict[Path, tuple[Text, list[TokenizedTexts]]] = {}
        self.paths: dict[str, Path] = {}

    def request(self, texts: Sequence[Text], any_spelling: bool = False) -> dict[str, str]:
        """Checks the texts before any long work. Returns why the model lacks some languages.

        With `any_spelling`, a stored fr.npy serves a text that is named fra.
        """
        stored = {find_language(path.stem): path for path in sorted(self._folder.glob("*.npy"))}
        lacking = {}
        for text in texts:
            path = self._folder / f"{text.name}.npy"
            path = stored.get(language_code(text.name), path) if any_spelling else path
            if has_content(path):
                self._reused[path] = text
            else:
                places = [f"{text.origin}, line {line}" for line in text.lines]
                try:
                    batches = embedding.tokenise(
                        self._model, text.sentences, text.name, self._pooling, places
                    )
                except MissingLanguage as error:
                    lacking[text.name] = str(error)
                    continue
                self._waiting[path] = text, batches
            self.paths[text.name] = path
        return lacking

    def require_same(self) -> None:
        """Refuses the vectors that are there already, if they were made otherwise."""
        for path, text in self._reused.items():
            record = self._record(path, text, [x for x in self._reused if x != path])
            if record.stored["version"] != record.fields["version"]:
                with contextlib.suppress(OSError):  # another's vectors may be read-only
                    record.update()

    def open(self, text: Text) -> Float[np.ndarray, "layers+1 sentences width"]:
        path = self.paths[text.name]
        if (vectors := open_array(path)).shape != self._shape(len(text.sentences)):
            raise InputError(f"{path} has the wrong shape, {vectors.shape}. Delete it.")
        return vectors

    def fill(self, only: Container[str]) -> None:
        """Writes one language while the model reads the next."""
        # Devices take one batch each and wait for the slowest, so like sizes go together.
        by_size = sorted(self._waiting.items(), key=lambda item: -len(item[1][1][0].tokens))
        waiting = {path: work for path, work in by_size if work[0].name in only}
        self._waiting.clear()
        if not waiting:
            return
        every = [batch for _, batches in waiting.values() for batch in batches]
        tokens = sum(len(batch.tokens) for batch in every)

        def launch() -> Iterator[tuple[TokenizedTexts, embedding.Totals]]:
            for part in zip(
                every, embedding.launch(self._model, every, self._pooling), strict=True
            ):
                bar.update(len(part[0].tokens))
                yield part

        launched = launch()
        saves: collections.deque[concurrent.futures.Future] = collections.deque()
        with (
            exclusive(self._folder / "vectors"),
            tqdm(total=tokens, desc="embedding", unit=" tokens", disable=None) as bar,
            concurrent.futures.ThreadPoolExecutor(_WRITERS) as pool,
        ):
            for path, (text, batches) in waiting.items():
                parts = itertools.islice(launched, len(batches))
                if len(batches) > 1:  # too large to hold, so it is written as it is made
                    self._save(path, text, parts)
                    continue
                saves.append(pool.submit(self._save, path, text, list(parts)))
                while saves and (len(saves) > _WRITERS or saves[0].done()):
                    saves.popleft().result()
            for save in saves:
                save.result()

    def _shape(self, sentences: int) -> tuple[int, int, int]:
        return self._model.config.layers + 1, sentences, self._model.config.width

    def _save(
        self, path: Path, text: Text, parts: Iterable[tuple[TokenizedTexts, embedding.Totals]]
    ) -> None:
        count, skipped = len(text.sentences), sorted(set(range(1, text.lines[-1])) - {*text.lines})
        shape, row_bytes, row = self._shape(count), 4 * self._model.config.width, 0
        record = self._record(path, text).kept(origin=text.origin, skipped_lines=skipped)
        with record, open_atomically(path) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            for batch, totals in parts:
                for layer, vectors in enumerate(embedding.finish(batch, totals)):
                    file.seek(start + (layer * count + row) * row_bytes)
                    file.write(vectors.data)
                row += len(batch.lengths)

    def _record(self, path: Path, text: Text, others: Sequence[Path] = ()) -> Record:
        settings = self.identity.settings | {"sentences": digest(text.sentences)}
        return Record(path, dataclasses.replace(self.identity, settings=settings), derived=others)


def embed_corpus(
    model: AnyModel,
    corpus: str | os.PathLike[str] | Corpus,
    out: str | os.PathLike[str],
    langs: Iterable[str] | None = None,
    *,
    split: str | None = None,
    sentences: int | None = None,
    pooling: Pooling = MEAN,
    about: Fields | None = None,
) -> dict[str, Path]:
    """Writes `<lang>.npy`, of shape (layers + 1, sentences, width), for each language that `out`
    lacks. Returns every language's file.

    Args:
        langs: by default, all of the corpus that the model can read.
        sentences: use only the first so many.
        about: anything more to record with the vectors.
    """
    path = Path(out).expanduser()
    texts = read_texts(corpus, langs, split, limit=sentences, stored=stored_sentences(path))
    folder = VectorFolder(path, model, pooling, about)
    lacking = folder.request(texts)
    folder.require_same()
    if lacking and (langs is not None or not folder.paths):
        raise InputError(" ".join(lacking.values()))
    for name, reason in lacking.items():
        _log.warning("Left out %s. %s", name, reason)
    folder.fill(only=folder.paths)
    return folder.paths
