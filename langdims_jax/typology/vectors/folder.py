"""A folder of sentence vectors: `<lang>.npy`, and beside it the record of how it was made."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from langdims_jax.data.corpus import Corpus
from langdims_jax.data.languages import find_language, language_code
from langdims_jax.errors import InputError
from langdims_jax.hardware import hosts
from langdims_jax.hardware.board import Board
from langdims_jax.hardware.shared_output import contributing
from langdims_jax.models.loading.language_tags import MissingLanguage
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.runtime.states import embedding
from langdims_jax.runtime.states.encoder_model import AnyModel
from langdims_jax.runtime.states.pooling import MEAN, Pooling
from langdims_jax.store import buckets
from langdims_jax.store.files import Fields, has_content, open_array, open_atomically
from langdims_jax.store.identity import digest
from langdims_jax.store.record import Record, exclusive, peek, record_path
from langdims_jax.typology.vectors.file import VectorFile
from langdims_jax.typology.vectors.texts import Text, read_texts

_WRITERS, _PARTS = 4, "vectors.parts"
_log = logging.getLogger(__name__)


def stored_sentences(folder: Path) -> set[str]:
    buckets.catch_up(folder)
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
        buckets.catch_up(folder)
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
        buckets.catch_up(path := self.paths[text.name])
        if (vectors := open_array(path)).shape != self._shape(len(text.sentences)):
            raise InputError(f"{path} has the wrong shape, {vectors.shape}. Delete it.")
        return vectors

    def fill(self, only: Container[str]) -> None:
        """Each host writes the languages that it reads. One of several batches, which hosts may
        share, is put together by the first."""
        # The largest go first, so that no copy is left with one at the end.
        by_size = sorted(self._waiting.items(), key=lambda item: -len(item[1][1][0].tokens))
        waiting = {path: work for path, work in by_size if work[0].name in only}
        self._waiting.clear()
        if not waiting:
            return
        pieces = [(path, n) for path, (_, batches) in waiting.items() for n in range(len(batches))]
        several = jax.process_count() > 1
        shared = [path for path, (_, batches) in waiting.items() if several and batches[1:]]
        parts = Path(_PARTS, hosts.leaders(uuid.uuid4().hex))
        with exclusive(self._folder / "vectors"), contextlib.ExitStack() as stack:
            with contributing(self._folder) as own:
                files = {x: self._file(own / x.name, text) for x, (text, _) in waiting.items()}
                for file in files.values():
                    stack.push(file.__exit__)

                def save(piece: int, vectors: np.ndarray) -> None:
                    path, number = pieces[piece]
                    if path in shared:
                        with open_atomically(own / parts / f"{piece}.npy") as part:
                            np.save(part, vectors)
                    else:
                        files[path].write(number * embedding.BATCH, vectors)

                self._embed([waiting[path][1][number] for path, number in pieces], save)
            with Board().together():
                if hosts.is_leader():
                    buckets.fall_behind(self._folder / parts)
                    buckets.catch_up(self._folder / parts)
                    for piece, (path, number) in enumerate(pieces):
                        if path in shared:
                            vectors = open_array(self._folder / parts / f"{piece}.npy")
                            files[path].write(number * embedding.BATCH, vectors)
                    shutil.rmtree(self._folder / _PARTS, ignore_errors=True)
                    buckets.flush()
        for path in waiting if several else ():
            if not path.exists():
                buckets.fall_behind(path)
                buckets.fall_behind(record_path(path))
        # Other hosts link to the files of a shared folder, and leave those of a bucket there.
        if hosts.is_leader() or not buckets.is_url(buckets.original(str(self._folder))):
            buckets.catch_up(self._folder)

    def _embed(
        self, batches: Sequence[TokenizedTexts], save: Callable[[int, np.ndarray], None]
    ) -> None:
        """Saves a batch while the model reads the next."""
        saves: collections.deque[concurrent.futures.Future] = collections.deque()
        tokens = sum(len(batch.tokens) for batch in batches) // jax.process_count()

        def finish(number: int, totals: embedding.Totals) -> None:
            save(number, embedding.finish(batches[number], totals))

        with (
            tqdm(total=tokens, desc="embedding", unit=" tokens", disable=None) as bar,
            concurrent.futures.ThreadPoolExecutor(_WRITERS) as pool,
        ):
            for number, totals in embedding.launch(self._model, batches, self._pooling):
                bar.update(len(batches[number].tokens))
                saves.append(pool.submit(finish, number, totals))
                while saves and (len(saves) > _WRITERS or saves[0].done()):
                    saves.popleft().result()
            for each in saves:
                each.result()

    def _shape(self, sentences: int) -> tuple[int, int, int]:
        return self._model.config.layers + 1, sentences, self._model.config.width

    def _file(self, path: Path, text: Text) -> VectorFile:
        def record() -> contextlib.AbstractContextManager[Record]:
            skipped = sorted(set(range(1, text.lines[-1])) - {*text.lines})
            return self._record(path, text).kept(origin=text.origin, skipped_lines=skipped)

        return VectorFile(path, self._shape(len(text.sentences)), record)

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
