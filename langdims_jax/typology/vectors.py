"""A folder of sentence vectors: `<lang>.npy`, and beside it the record of how it was made."""

import collections
import concurrent.futures
import dataclasses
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
from langdims_jax.models.language_tags import MissingLanguage
from langdims_jax.models.sentences import Sentences
from langdims_jax.runtime import embedding
from langdims_jax.runtime.encoder_model import AnyModel
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.outputs import Fields, claim, digest, exclusive, versions
from langdims_jax.runtime.pooling import MEAN, Pooling
from langdims_jax.storage import open_array, open_atomically, remove_drafts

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
) -> list[Text]:
    """The first `limit` sentences of `langs`, or of every language in the corpus."""
    if limit is not None:
        require_range("sentences", limit, 1)
    if langs is None:
        langs = corpus.lines if isinstance(corpus, Corpus) else corpus_languages(corpus, split)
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


class VectorFolder:
    """Makes the vectors that a folder lacks, and refuses a folder that holds other ones."""

    def __init__(
        self, folder: Path, model: AnyModel, pooling: Pooling, about: Fields | None = None
    ) -> None:
        self._folder, self._model, self._pooling = folder, model, pooling
        self._about = {"model": model.describe(), **(about or {}), "versions": versions()}
        self._waiting: dict[Path, tuple[Text, list[Sentences]]] = {}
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
            if path.exists():
                self._claim(path, text, taken=True)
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
        first = next(iter(waiting.values()))[1][0]
        if isinstance(self._model, LanguageModel) and first.is_text[0]:
            _log.warning(
                "This model has no BOS, so its first token's massive activations may swamp the "
                "means of middle layers. --skip_first_token leaves that token out."
            )
        every = [batch for _, batches in waiting.values() for batch in batches]
        tokens = sum(len(batch.tokens) for batch in every)

        def launch() -> Iterator[tuple[Sentences, embedding.Totals]]:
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
                self._claim(path, text, taken=path.exists())
                parts = itertools.islice(launched, len(batches))
                if len(batches) > 1:  # too large to hold, so it is written as it is made
                    self._save(path, len(text.sentences), parts)
                    continue
                saves.append(pool.submit(self._save, path, len(text.sentences), list(parts)))
                while saves and (len(saves) > _WRITERS or saves[0].done()):
                    saves.popleft().result()
            for save in saves:
                save.result()

    def _shape(self, sentences: int) -> tuple[int, int, int]:
        return self._model.config.layers + 1, sentences, self._model.config.width

    def _save(
        self, path: Path, count: int, parts: Iterable[tuple[Sentences, embedding.Totals]]
    ) -> None:
        shape, row_bytes, row = self._shape(count), 4 * self._model.config.width, 0
        remove_drafts(path)
        with open_atomically(path) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            for batch, totals in parts:
                for layer, vectors in enumerate(embedding.finish(batch, totals)):
                    file.seek(start + (layer * count + row) * row_bytes)
                    file.write(vectors.data)
                row += len(batch.lengths)

    def _claim(self, path: Path, text: Text, taken: bool) -> None:
        settings = {
            "model": self._model.checkpoint.fingerprint,
            "dtype": self._model.dtype.name,
            "sentences": digest(text.sentences),
            **dataclasses.asdict(self._pooling),
        }
        skipped = sorted(set(range(1, text.lines[-1])).difference(text.lines))
        about = {"origin": text.origin, "skipped_lines": skipped, **self._about}
        claim(path, settings, about, taken)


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
    folder = VectorFolder(Path(out).expanduser(), model, pooling, about)
    lacking = folder.request(read_texts(corpus, langs, split, limit=sentences))
    if lacking and (langs is not None or not folder.paths):
        raise InputError(" ".join(lacking.values()))
    for name, reason in lacking.items():
        _log.warning("Left out %s. %s", name, reason)
    folder.fill(only=folder.paths)
    return folder.paths
