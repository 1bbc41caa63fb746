"""Generates text, steered or not."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from langdims_jax.data.languages import language_code
from langdims_jax.data.text import THINK
from langdims_jax.errors import InputError, require_range
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.sites import UNEDITED, Site
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.generate.requests import Completion, Request
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.replicas import all_outputs
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Edit, EditSpec, Entry, Steering, build_edit
from langdims_jax.steering.recipe import MAX_ALPHA, POSITIONS, require_choice
from langdims_jax.steering.templates import fill_template
from langdims_jax.store.generations import Output
from langdims_jax.store.identity import digest

Lang = str | Steering | None


class Job:
    """Prompts and their steering, checked and tokenised. Making one reads no weights."""

    def __init__(
        self,
        model: LanguageModel,
        prompts: Sequence[str],
        control: Control | None = None,
        lang: Lang | Sequence[Lang] = None,
        decoding: Decoding | None = None,
        *,
        chat: bool | None = None,
        think: bool = False,
        allow_other_weights: bool = False,
        places: Sequence[str] | None = None,
    ) -> None:
        self._model, self._decoding = model, decoding or Decoding()
        self.chat, self.think = uses_chat(control, chat) or think, think
        specs = specs_for(model, len(prompts), control, lang, allow_other_weights)
        prompts = [as_asked(*pair) for pair in zip(prompts, specs, strict=True)]
        limits = [self._decoding.max_new_tokens] * len(prompts)
        encoded = model.encode(prompts, self.chat, places, think)
        # Where the template opens the reasoning, the output repeats that, so scores can skip it.
        is_open = think and model.tokenizer.as_chat("", think).rstrip().endswith(THINK)
        self._opening = THINK if is_open else ""
        self._edit, requests = steered_requests(model.config, encoded, specs, limits)

        self.requests: list[Request] = []
        repeats = collections.Counter[str]()
        for prompt, request in zip(prompts, requests, strict=True):
            # Seeded by the text, so order does not matter, yet a repeated prompt is drawn afresh.
            repeats[prompt] += 1
            seed = int(digest([self._decoding.seed, prompt, repeats[prompt]]), 16)
            self.requests.append(request._replace(seed=seed))

    def run(
        self, only: Iterable[int] | None = None, batch_size: int | None = None
    ) -> Iterator[Completion]:
        """Completes every prompt, or `only` those. It yields this host's, as they finish."""
        indices = list(range(len(self.requests)) if only is None else only)
        requests = [self.requests[index] for index in indices]
        job = self._model, requests, self._decoding, self._edit, batch_size
        for completion in complete(*job, own_only=True):
            text = self._opening + completion.text
            yield completion._replace(request=indices[completion.request], text=text)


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
) -> tuple[Edit, list[Request]]:
    specs = list(map(editing, specs))
    edit, entries = build_edit(config, [spec for spec in specs if spec])
    asked = zip(prompts, limits, specs, strict=True)
    return edit, [steered_request(*each, each[2] and entries[each[2]]) for each in asked]


def editing(spec: EditSpec | None) -> EditSpec | None:
    """The spec, unless it changes nothing."""
    return spec if spec and len(spec.language.indices) else None


def steered_request(
    tokens: list[int], limit: int, spec: EditSpec | None, entry: Entry | None
) -> Request:
    if not (spec and entry):
        return Request(tokens, limit, UNEDITED, slice(0))
    return Request(tokens, limit, entry.number, spec.span(len(tokens)), fork=entry.fork)


def stream(
    model: LanguageModel,
    prompts: str | Sequence[str],
    control: Control | None = None,
    lang: Lang | Sequence[Lang] = None,
    decoding: Decoding | None = None,
    *,
    chat: bool | None = None,
    think: bool = False,
    batch_size: int | None = None,
    allow_other_weights: bool = False,
) -> Iterator[tuple[int, Output]]:
    """Yields each prompt's index and output as it finishes.

    Args:
        control: from `find_control` or `load_control`. Without one, nothing is steered.
        lang: a language or a `Steering` for all prompts, or a list with one for each, in which None
            leaves a prompt unsteered. A control with a single language needs none.
        chat: wrap each prompt in the model's chat template, as a user's turn. By default that is
            done if the control was found so.
        think: let a reasoning model think first, in the chat template.
        batch_size: rows decoded together. The default suits the device and its free memory.
        allow_other_weights: accept a control found on another model of the same shape.
    """
    job = Job(
        model,
        [prompts] if isinstance(prompts, str) else prompts,
        control,
        lang,
        decoding,
        chat=chat,
        think=think,
        allow_other_weights=allow_other_weights,
    )
    return all_outputs((done.request, done.output) for done in job.run(batch_size=batch_size))


def _in_order[**Arguments](
    finishing: Callable[Arguments, Iterator[tuple[int, Output]]],
) -> Callable[Arguments, list[Output]]:
    @functools.wraps(finishing, assigned=())
    def generate(*arguments: Arguments.args, **options: Arguments.kwargs) -> list[Output]:
        """Each prompt's output, in order. The arguments are those of `stream`."""
        return [output for _, output in sorted(finishing(*arguments, **options))]

    return generate


generate = _in_order(stream)
