"""Translates texts with a T5, as its folder says: task token, preparation and search."""

import dataclasses
import logging
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from langdims_jax.errors import InputError, require_range
from langdims_jax.finetune.training import BASELINES, GLOSS, NETWORK, SYSTEMS
from langdims_jax.finetune.translator.choice import Chosen
from langdims_jax.finetune.translator.preparation import Preparation
from langdims_jax.hardware import hosts
from langdims_jax.models.loading.tokenizer import shorten
from langdims_jax.runtime.replicas import all_outputs, schedule
from langdims_jax.runtime.translate.beams import BeamSearch
from langdims_jax.runtime.translate.model import TranslationModel
from langdims_jax.runtime.translate.scheduler import TranslationScheduler
from langdims_jax.store.files import Fields
from langdims_jax.store.generations import LENGTH, STOP, Output
from langdims_jax.store.identity import digest

_log = logging.getLogger(__name__)
# A drafter takes seconds to build, so it lasts as long as its model.
_PREPARATIONS: weakref.WeakKeyDictionary[TranslationModel, Preparation] = (
    weakref.WeakKeyDictionary()
)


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
        system: str | None = None,
        places: Sequence[str] | None = None,
        truncate: bool = False,
        **search: Any,
    ) -> None:
        stored = model.checkpoint.read_json("generation_config.json")
        given = stored | {key: value for key, value in search.items() if value is not None}
        names = (field.name for field in dataclasses.fields(BeamSearch))
        self.model, self.texts = model, texts
        self._search = BeamSearch(**{x: given[x] for x in names if x in given})
        if model not in _PREPARATIONS:
            _PREPARATIONS[model] = Preparation.read(model.checkpoint)
        self.preparation = _PREPARATIONS[model]
        self.choice = Chosen.read(model.checkpoint, bool(self.preparation.draft))
        self.system = self._checked(system)

        prefix = task_prefix(model) if prefix is None else prefix
        self._clean = list(map(self.preparation.clean, texts))
        self._sources = self._encode(prefix, (), truncate)
        for index, (text, tokens) in enumerate(zip(texts, self._sources, strict=True)):
            place = places[index] if places else f"Text {index + 1}"
            model.require_readable(
                tokens if text.strip() else [], f"{place}: the text {text[:30]!r}"
            )
        drafter = self.preparation.drafter
        self.drafts = [drafter.drafts(text) if drafter else [] for text in self._clean]
        if drafter:  # a source that fits is never refused for its draft
            self._sources = self._encode(prefix, [x[0].text for x in self.drafts], truncate=True)
        unread = sum(model.tokenizer.unknown in tokens for tokens in self._sources)
        if unread and self.system == NETWORK:
            _log.warning("%d texts have characters that the model has no token for.", unread)

    @property
    def network_settings(self) -> Fields:
        return {**dataclasses.asdict(self._search), "sources": digest(self._sources)}

    @property
    def settings(self) -> Fields:
        return self.network_settings | {"system": self.system}

    def explain(self) -> None:
        """Says what the user would not expect of the text that they get."""
        if self.system == self.choice.system and self.system != NETWORK:
            _log.info("This is %s, as the network did no better.", SYSTEMS[self.system])
        for name in self.choice.lost_to:
            _log.warning(
                "In its test, this translator scored below %s. Its text is not to be relied on; "
                "report.html says what would help.",
                BASELINES[name],
            )

    def output(self, index: int, network: str, system: str | None = None) -> Output:
        """A system's text, given what the network wrote."""
        system, drafter = system or self.system, self.preparation.drafter
        if system == NETWORK or not drafter:
            text = network
        elif system == GLOSS:
            text = drafter.gloss(self._clean[index])
        else:
            text = self.drafts[index][0].text
        return text if isinstance(text, Output) else Output(text)

    def run(
        self, indices: Sequence[int] | None = None, batch_size: int | None = None
    ) -> Iterator[tuple[int, Output]]:
        """The index and output of each text that this host translates, as it finishes."""
        if self.system == NETWORK:
            return self.run_network(indices, batch_size)
        wanted = range(len(self.texts)) if indices is None else indices
        return ((n, self.output(n, "")) for n in wanted if hosts.is_leader())

    def run_network(
        self, indices: Sequence[int] | None = None, batch_size: int | None = None
    ) -> Iterator[tuple[int, Output]]:
        if batch_size is not None:
            require_range("batch_size", batch_size, 1, 4096)
        indices = range(len(self._sources)) if indices is None else indices
        if not indices:
            return
        model = self.model
        sources: list[Sequence[int]] = [self._sources[index] for index in indices]
        hosts.require_same("their texts", lambda: sources)

        def scheduler(replica: TranslationModel) -> TranslationScheduler:
            return TranslationScheduler(replica.runner, sources, self._search, batch_size)

        longest_first = sorted(range(len(sources)), key=lambda n: -len(sources[n]))
        for number, tokens in schedule(model, sources, [[n] for n in longest_first], scheduler):
            reason = STOP if tokens[-1] == model.config.end_token else LENGTH
            yield indices[number], Output(model.tokenizer.output_text(tokens), reason)

    def _checked(self, system: str | None) -> str:
        offered = [*SYSTEMS] if self.preparation.draft else [NETWORK]
        if system is not None and system not in offered:
            raise InputError(f"system is {system!r}, but this model has {', '.join(offered)}.")
        return system or self.choice.system

    def _encode(self, prefix: str, drafts: Sequence[str], truncate: bool) -> list[list[int]]:
        inputs = self.preparation.inputs(self._clean, drafts)
        sources = self.model.tokenizer.encode([f"{prefix}{text}" for text in inputs])
        return [shorten(x, self.model.longest_input) for x in sources] if truncate else sources


def translate(
    model: TranslationModel,
    texts: Sequence[str] | str,
    *,
    prefix: str | None = None,
    system: str | None = None,
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    batch_size: int | None = None,
) -> list[Output]:
    """The translations, in order. What is not given comes from the model's folder.

    Args:
        system: "network", "draft" or "gloss", in place of the one that the run chose.
    """
    job = Translation(
        model,
        [texts] if isinstance(texts, str) else texts,
        prefix=prefix,
        system=system,
        max_new_tokens=max_new_tokens,
        num_beams=num_beams,
        length_penalty=length_penalty,
    )
    job.explain()
    return [output for _, output in sorted(all_outputs(job.run(batch_size=batch_size)))]
