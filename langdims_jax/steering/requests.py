"""How each prompt is steered, and the requests that say so to the engine."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from langdims_jax.data.conversations import (
    AnyPrompt,
    GivenPrompt,
    as_prompt,
    each_prompt,
    rewritten,
)
from langdims_jax.data.languages import closest_names, is_auto, language_code, language_name
from langdims_jax.errors import InputError, require_range
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.sites import Intervention, Site
from langdims_jax.runtime.generate.guard import Guard, Guarded, Marks
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.runtime.generate.verbatim import token_tables
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control, LanguageControl
from langdims_jax.steering.edits import EditSpec, Entry, Steering, build_edit
from langdims_jax.steering.interventions.tables import Edits, with_edits
from langdims_jax.steering.measure.drift import sample_evidence
from langdims_jax.steering.recipe import MAX_ALPHA, ON_DRIFT, POSITIONS, STEER, require_choice
from langdims_jax.steering.templates import fill_template

Lang = str | Steering | None
_LANGUAGES = 16  # that one compiled guard has room for
logger = logging.getLogger(__name__)


class SteeredPrompts(NamedTuple):
    prompts: list[AnyPrompt]  # as a control may have rewritten them
    specs: list[EditSpec | None]
    chat: bool


def steer_prompts(
    model: LanguageModel,
    given: GivenPrompt | Sequence[GivenPrompt],
    control: Control | None,
    lang: Lang | Sequence[Lang],
    chat: bool | None,
    allow_other_weights: bool,
    system: str | None = None,
) -> SteeredPrompts:
    prompts = [as_prompt(each, system) for each in each_prompt(given)]
    if converses := not all(isinstance(each, str) for each in prompts):
        if chat is False:
            raise InputError("Messages and a system prompt need the chat template.")
        chat = converses
    if control and lang is not None:
        langs = [lang] * len(prompts) if isinstance(lang, str | Steering) else list(lang)
        lang = without_auto(langs, prompts, control) if len(langs) == len(prompts) else langs
    specs = specs_for(model, len(prompts), control, lang, allow_other_weights)
    asked = list(map(_as_asked, prompts, specs, strict=True))
    return SteeredPrompts(asked, specs, uses_chat(control, chat))


def uses_chat(control: Control | None, chat: bool | None) -> bool:
    """Unless told otherwise, prompts take the form that the control was found on."""
    return bool(control and control.chat) if chat is None else chat


def without_auto(
    langs: Sequence[Lang], prompts: Sequence[AnyPrompt], control: Control
) -> list[Lang]:
    """A prompt is left unsteered if the control lacks its language."""
    resolved, lacking = list(langs), collections.Counter[str]()
    for index, each in enumerate(langs):
        if each and is_auto((steering := Steering(each) if isinstance(each, str) else each).lang):
            from langdims_jax.metrics.user_language import user_language  # it loads fastText

            code = user_language(prompts[index]) or control.source_lang
            held = next(iter(closest_names(code, control.languages)), None)
            resolved[index] = held and dataclasses.replace(steering, lang=held)
            lacking[language_name(code)] += not held and code != control.source_lang
    for name, count in (+lacking).items():
        logger.warning("The control has no %s, so %d prompts in it are not steered.", name, count)
    return resolved


def specs_for(
    model: LanguageModel,
    count: int,
    control: Control | None,
    lang: Lang | Sequence[Lang],
    allow_other_weights: bool,
) -> list[EditSpec | None]:
    """How each of `count` prompts is steered."""
    if control:
        control.require_fit(model, allow_other_weights)
    if control and lang is None:
        lang = control.resolve(None)
    langs = [lang] * count if isinstance(lang, Lang) else list(lang)
    if len(langs) != count:
        raise InputError(f"There are {count} prompts but {len(langs)} languages.")
    if control is None and any(langs):
        raise InputError("A language was given, but no control to steer with.")
    steerings = [Steering(each) if isinstance(each, str) else each for each in langs]
    for code in {language_code(steering.lang) for steering in steerings if steering}:
        if control:
            control.warn_if_it_failed(code)
    resolved = {
        each: resolve(each, control) for each in dict.fromkeys(steerings) if each and control
    }
    measured: dict[LanguageControl, LanguageControl] = {}
    for each, spec in resolved.items():
        if control and spec.on_drift and (own := spec.language).evidence is None:
            if own not in measured:
                evidence = sample_evidence(model, control.resolve(each.lang), control.source_lang)
                measured[own] = own.having(evidence=evidence)
            resolved[each] = spec._replace(language=measured[own])
    return [resolved[steering] if steering else None for steering in steerings]


def resolve(steering: Steering, control: Control) -> EditSpec:
    """The spec, with the control's own choices where none were given."""
    language = control[steering.lang]
    if steering.layer is not None and language.layer is None:
        raise InputError("This control does not act at one layer, so its layer cannot be changed.")
    layer = language.layer if steering.layer is None else steering.layer
    alpha = language.alpha if steering.alpha is None else steering.alpha
    positions, site = steering.positions or control.positions, Site[control.site.upper()]
    if layer is not None:
        require_range("layer", layer, int(site == Site.PRE_MLP), control.model["layers"])
    require_range("alpha", alpha, 0, MAX_ALPHA)
    require_choice("positions", positions, POSITIONS)
    require_choice("steer", steer := steering.steer or control.steer, STEER)
    if on_drift := steer == ON_DRIFT:
        require_choice("With on_drift, positions", steering.positions or "answer", ["answer"])
        positions = "answer"
    protects = control.protect if steering.protect is None else steering.protect
    return EditSpec(
        language,
        site,
        layer,
        alpha,
        positions,
        control.edit_first_token,
        on_drift,
        protects,
        control.instruction(steering.lang) if on_drift else None,
    )


def _as_asked(prompt: AnyPrompt, spec: EditSpec | None) -> AnyPrompt:
    """A control of the `named` method steers by rewriting the prompt."""
    template = spec and spec.language.template
    return rewritten(prompt, functools.partial(fill_template, template)) if template else prompt


def steered_requests(
    config: DecoderConfig,
    prompts: Sequence[list[int]],
    specs: Sequence[EditSpec | None],
    limits: Sequence[int],
    edits: Edits = None,
) -> tuple[Intervention, list[Request]]:
    specs = list(map(editing, specs))
    edit, entries = build_edit(config, [spec for spec in specs if spec])
    asked = zip(prompts, limits, specs, strict=True)
    requests = [steered_request(*each, each[2] and entries[each[2]]) for each in asked]
    return with_edits(config, edit, requests, edits)


def guarded(
    model: LanguageModel, edit: Intervention, specs: Iterable[EditSpec | None]
) -> tuple[Intervention, dict[EditSpec | None, Marks]]:
    """The edit with any guard that these specs need, and the marks that each starts with."""
    marks, rows = dict[EditSpec | None, Marks](), dict[bytes, int]()
    for spec in dict.fromkeys(specs):
        marks[spec], watched = Marks(), 0
        if spec and editing(spec):
            if spec.on_drift and spec.language.evidence is not None:
                watched = rows.setdefault(spec.language.evidence.tobytes(), len(rows) + 1)
            marks[spec] = Marks(int(spec.protects), watched, paused=int(watched > 0))
    if not any(map(any, marks.values())):
        return edit, marks
    evidence = np.zeros((round_up(len(rows) + 1, [_LANGUAGES]), model.config.vocab_size), np.int8)
    for content, row in rows.items():
        if len(content) != model.config.vocab_size:
            raise InputError("The control's evidence of drift is for another vocabulary.")
        evidence[row] = np.frombuffer(content, np.int8)
    guard = Guard(token_tables(model.tokenizer, model.config.vocab_size), evidence)
    return Guarded(edit, guard), marks


def with_fallback(request: Request, fallback: Request) -> Request:
    """The fallback is the same but for its prompt, and what follows from that."""
    own = {"prompt": fallback.prompt, "edit_ids": fallback.edit_ids}
    return request._replace(fallback=request._replace(**own))  # type: ignore[arg-type]


def editing(spec: EditSpec | None) -> EditSpec | None:
    """The spec, unless it changes nothing."""
    return spec if spec and len(spec.language.indices) else None


def steered_request(
    tokens: list[int], limit: int, spec: EditSpec | None, entry: Entry | None
) -> Request:
    if not (spec and entry):
        return Request(tokens, limit)
    return Request(tokens, limit, spec.edit_ids(entry.number, len(tokens)), fork=entry.fork)
