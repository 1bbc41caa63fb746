"""Translates texts with a T5, as its folder says: task token, preparation and search."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from langdims_jax.errors import InputError, require_range
from langdims_jax.finetune.data.lexicon import Lexicon
from langdims_jax.finetune.data.pairs import tidy
from langdims_jax.hardware import hosts
from langdims_jax.models.loading.tokenizer import shorten
from langdims_jax.runtime.replicas import all_outputs, schedule
from langdims_jax.runtime.translate.beams import BeamSearch
from langdims_jax.runtime.translate.model import TranslationModel
from langdims_jax.runtime.translate.scheduler import TranslationScheduler
from langdims_jax.store.files import Fields
from langdims_jax.store.generations import LENGTH, STOP, Output
from langdims_jax.store.identity import digest

PREPARATION = "preparation.json"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Preparation:
    """What is done to a source before the model reads it, in training and after."""

    remove_spaces: bool = False
    substitutions: dict[str, list[str]] | None = None
    version: int = 1

    def apply(self, texts: Sequence[str]) -> list[str]:
        texts = [tidy(x).replace(" ", "") if self.remove_spaces else tidy(x) for x in texts]
        if not self.substitutions:
            return texts
        lexicon = Lexicon(self.substitutions)
        return [f"{text} | {lexicon.substitute(text)}" for text in texts]


def task_prefix(model: TranslationModel) -> str:
    tasks = list(
        (model.checkpoint.read_json("config.json").get("task_specific_params") or {}).values()
    )
    return tasks[0].get("prefix", "") if len(tasks) == 1 else ""


def source_language(model: TranslationModel) -> str | None:
    """That of a model which `finetune` wrote, from its task token."""
    found = re.fullmatch(r"<(.+?)2(\D.*)>", task_prefix(model))
    return found[1] if found else None


class Translation:
    """A checked job. `places` label the texts in messages."""

    def __init__(
        self,
        model: TranslationModel,
        texts: Sequence[str],
        *,
        prefix: str | None = None,
        places: Sequence[str] | None = None,
        truncate: bool = False,
        **search: Any,
    ) -> None:
        read = model.checkpoint.read_json
        stored = read("generation_config.json")
        given = stored | {key: value for key, value in search.items() if value is not None}
        names = (field.name for field in dataclasses.fields(BeamSearch))
        self._model, self._search = model, BeamSearch(**{x: given[x] for x in names if x in given})
        prefix = task_prefix(model) if prefix is None else prefix
        if (preparation := read(PREPARATION)).get("version", 1) != Preparation.version:
            raise InputError(f"{model.checkpoint.name} is of a newer format; upgrade langdims.")
        prepared = Preparation(**preparation).apply(texts)
        self._sources = model.tokenizer.encode([f"{prefix}{text}" for text in prepared])
        if truncate:
            self._sources = [shorten(x, model.longest_input) for x in self._sources]
        for index, (text, tokens) in enumerate(zip(texts, self._sources, strict=True)):
            place = places[index] if places else f"Text {index + 1}"
            model.require_readable(
                tokens if text.strip() else [], f"{place}: the text {text[:30]!r}"
            )
        if unread := sum(model.tokenizer.unknown in tokens for tokens in self._sources):
            _log.warning("%d texts have characters that the model has no token for.", unread)

    @property
    def settings(self) -> Fields:
        return {**dataclasses.asdict(self._search), "sources": digest(self._sources)}

    def run(
        self, indices: Sequence[int] | None = None, batch_size: int | None = None
    ) -> Iterator[tuple[int, Output]]:
        """The index and output of each text that this host translates, as it finishes."""
        if batch_size is not None:
            require_range("batch_size", batch_size, 1, 4096)
        indices = range(len(self._sources)) if indices is None else indices
        if not indices:
            return
        model = self._model
        sources: list[Sequence[int]] = [self._sources[index] for index in indices]
        hosts.require_same("their texts", lambda: sources)

        def scheduler(replica: TranslationModel) -> TranslationScheduler:
            return TranslationScheduler(replica.runner, sources, self._search, batch_size)

        longest_first = sorted(range(len(sources)), key=lambda n: -len(sources[n]))
        for number, tokens in schedule(model, sources, [[n] for n in longest_first], scheduler):
            reason = STOP if tokens[-1] == model.config.end_token else LENGTH
            yield indices[number], Output(model.tokenizer.output_text(tokens), reason)


def translate(
    model: TranslationModel,
    texts: Sequence[str] | str,
    *,
    prefix: str | None = None,
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    batch_size: int | None = None,
) -> list[Output]:
    """The translations, in order. What is not given comes from the model's folder."""
    job = Translation(
        model,
        [texts] if isinstance(texts, str) else texts,
        prefix=prefix,
        max_new_tokens=max_new_tokens,
        num_beams=num_beams,
        length_penalty=length_penalty,
    )
    return [output for _, output in sorted(all_outputs(job.run(batch_size=batch_size)))]
