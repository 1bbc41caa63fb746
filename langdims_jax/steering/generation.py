"""Generates text, steered or not."""

import collections
import logging
from collections.abc import Iterable, Iterator, Sequence

from langdims_jax.data.languages import language_code, language_name
from langdims_jax.errors import InputError, require_range
from langdims_jax.models.sites import UNEDITED, Site
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.engine import Completion, Request, complete
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.outputs import digest
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Setting, Steering, build_edit, edited_span
from langdims_jax.steering.recipe import MAX_ALPHA, POSITIONS, require_choice

Lang = str | Steering | None
logger = logging.getLogger(__name__)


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
        chat: bool = False,
        allow_other_weights: bool = False,
        places: Sequence[str] | None = None,
    ) -> None:
        self._model, self._decoding = model, decoding or Decoding()
        steerings = _steer_each(len(prompts), control, lang)
        encoded = model.encode(prompts, chat, places)
        if control:
            control.require_fit(model, allow_other_weights)
        resolved = {
            steering: _resolve(steering, control)
            for steering in dict.fromkeys(steerings)
            if steering and control
        }
        languages = control.languages.values() if control else ()
        self._edit, numbers = build_edit(
            model.config.width,
            [setting for setting, _ in resolved.values()],
            [(language.indices, language.values) for language in languages],
        )

        self.requests: list[Request] = []
        repeats = collections.Counter[str]()
        for prompt, tokens, steering in zip(prompts, encoded, steerings, strict=True):
            number, span = UNEDITED, slice(0)
            if steering:
                setting, positions = resolved[steering]
                number, span = numbers[setting], edited_span(positions, len(tokens))
            # Seeded by the text, so order does not matter, yet a repeated prompt is drawn afresh.
            repeats[prompt] += 1
            seed = int(digest([self._decoding.seed, prompt, repeats[prompt]]), 16)
            self.requests.append(Request(tokens, self._decoding.max_new_tokens, number, span, seed))

    def run(
        self, only: Iterable[int] | None = None, batch_size: int | None = None
    ) -> Iterator[Completion]:
        """Completes every prompt, or `only` those, in the order in which they finish."""
        indices = list(range(len(self.requests)) if only is None else only)
        requests = [self.requests[index] for index in indices]
        for completion in complete(self._model, requests, self._decoding, self._edit, batch_size):
            yield completion._replace(request=indices[completion.request])


def _steer_each(
    count: int, control: Control | None, lang: Lang | Sequence[Lang]
) -> list[Steering | None]:
    if control and lang is None:
        lang = control.resolve(None)
    langs = [lang] * count if isinstance(lang, Lang) else list(lang)
    if len(langs) != count:
        raise InputError(f"There are {count} prompts but {len(langs)} languages.")
    if control is None and any(langs):
        raise InputError("A language was given, but no control to steer with.")
    steerings = [Steering(each) if isinstance(each, str) else each for each in langs]
    for code in {language_code(steering.lang) for steering in steerings if steering}:
        if control and control[code].works is False:
            logger.warning("No setting worked for %s when this was tuned.", language_name(code))
    return steerings


def _resolve(steering: Steering, control: Control) -> tuple[Setting, str]:
    """The setting and the positions, with the control's own where none were given."""
    language = control[steering.lang]
    layer = language.layer if steering.layer is None else steering.layer
    alpha = language.alpha if steering.alpha is None else steering.alpha
    positions = steering.positions or control.positions
    require_range("layer", layer, 0, control.model["layers"])
    require_range("alpha", alpha, 0, MAX_ALPHA)
    require_choice("positions", positions, POSITIONS)
    pattern = list(control.languages).index(language_code(steering.lang))
    return Setting(Site[control.site.upper()], layer, alpha, pattern), positions


def stream(
    model: LanguageModel,
    prompts: str | Sequence[str],
    control: Control | None = None,
    lang: Lang | Sequence[Lang] = None,
    decoding: Decoding | None = None,
    *,
    chat: bool = False,
    batch_size: int | None = None,
    allow_other_weights: bool = False,
) -> Iterator[tuple[int, str]]:
    """Like `generate`, but yields (index, output) as each prompt finishes."""
    prompts = [prompts] if isinstance(prompts, str) else prompts
    job = Job(
        model, prompts, control, lang, decoding, chat=chat, allow_other_weights=allow_other_weights
    )
    return ((done.request, done.text) for done in job.run(batch_size=batch_size))


def generate(
    model: LanguageModel,
    prompts: str | Sequence[str],
    control: Control | None = None,
    lang: Lang | Sequence[Lang] = None,
    decoding: Decoding | None = None,
    *,
    chat: bool = False,
    batch_size: int | None = None,
    allow_other_weights: bool = False,
) -> list[str]:
    """Each prompt's output, in order.

    Args:
        control: from `find_control` or `load_control`. Without one, nothing is steered.
        lang: a language or a `Steering` for all prompts, or a list with one for each, in which None
            leaves a prompt unsteered. A control with a single language needs none.
        chat: wrap each prompt in the model's chat template, as a user's turn.
        batch_size: rows decoded together. The default suits the device and its free memory.
        allow_other_weights: accept a control found on another model of the same shape.
    """
    finished = stream(
        model,
        prompts,
        control,
        lang,
        decoding,
        chat=chat,
        batch_size=batch_size,
        allow_other_weights=allow_other_weights,
    )
    return [output for _, output in sorted(finished)]
