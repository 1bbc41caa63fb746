"""How each prompt is steered, and the requests that say so to the engine."""

from collections.abc import Sequence

from langdims_jax.data.languages import language_code
from langdims_jax.errors import InputError, require_range
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.sites import Intervention, Site
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import EditSpec, Entry, Steering, build_edit
from langdims_jax.steering.interventions.tables import Edits, with_edits
from langdims_jax.steering.recipe import MAX_ALPHA, POSITIONS, require_choice
from langdims_jax.steering.templates import fill_template

Lang = str | Steering | None


def uses_chat(control: Control | None, chat: bool | None) -> bool:
    """Unless told otherwise, prompts take the form that the control was found on."""
    return bool(control and control.chat) if chat is None else chat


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
    resolved = {each: resolve(each, control) for each in set(steerings) if each and control}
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
    return EditSpec(language, site, layer, alpha, positions, control.edit_first_token)


def as_asked(prompt: str, spec: EditSpec | None) -> str:
    """A control of the `named` method steers by rewriting the prompt."""
    template = spec and spec.language.template
    return fill_template(template, prompt) if template else prompt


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


def editing(spec: EditSpec | None) -> EditSpec | None:
    """The spec, unless it changes nothing."""
    return spec if spec and len(spec.language.indices) else None


def steered_request(
    tokens: list[int], limit: int, spec: EditSpec | None, entry: Entry | None
) -> Request:
    if not (spec and entry):
        return Request(tokens, limit)
    return Request(tokens, limit, spec.edit_ids(entry.number, len(tokens)), fork=entry.fork)
