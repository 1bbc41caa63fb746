"""Generates text, steered or not."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from langdims_jax.data.conversations import AnyPrompt, GivenPrompt, last_message, rewritten
from langdims_jax.data.text import THINK
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.generate.requests import Completion, Request
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.replicas import all_outputs
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import EditSpec
from langdims_jax.steering.interventions.tables import Edits, edits_of_each
from langdims_jax.steering.requests import (
    Lang,
    guarded,
    steer_prompts,
    steered_requests,
    with_fallback,
)
from langdims_jax.steering.templates import fill_template, speaks_of_code
from langdims_jax.store.generations import Output
from langdims_jax.store.identity import digest


class Job:
    """Prompts and their steering, checked and tokenised. Making one reads no weights."""

    def __init__(
        self,
        model: LanguageModel,
        given: GivenPrompt | Sequence[GivenPrompt],
        control: Control | None = None,
        lang: Lang | Sequence[Lang] = None,
        decoding: Decoding | None = None,
        *,
        edits: Edits = None,
        log_probs: bool = False,
        system: str | None = None,
        chat: bool | None = None,
        think: bool = False,
        allow_other_weights: bool = False,
        places: Sequence[str] | None = None,
    ) -> None:
        self._model, self._decoding = model, decoding or Decoding()
        asked = steer_prompts(
            model, given, control, lang, think or chat, allow_other_weights, system
        )
        (prompts, specs, self.chat), self.think = asked, think
        encoded = model.encode(prompts, self.chat, places, think)
        # Where the template opens the reasoning, the output repeats that, so scores can skip it.
        is_open = think and model.tokenizer.as_chat("", think).rstrip().endswith(THINK)
        self._opening = THINK if is_open else ""
        instructed = _instructed(model, prompts, specs, self.chat, think)
        origins, lists = [*range(len(prompts)), *instructed], edits_of_each(edits, len(prompts))
        edit, requests = steered_requests(
            model.config,
            [*encoded, *instructed.values()],
            [specs[n] for n in origins],
            [self._decoding.max_new_tokens] * len(origins),
            [lists[n] for n in origins],
        )
        self._edit, marks = guarded(model, edit, specs)

        self.requests: list[Request] = []
        repeats = collections.Counter[object]()
        for prompt, spec, request in zip(prompts, specs, requests, strict=False):
            # Seeded by the text, so order does not matter, yet a repeated prompt is drawn afresh.
            repeats[prompt] += 1
            seed = int(digest([self._decoding.seed, prompt, repeats[prompt]]), 16)
            self.requests.append(request._replace(seed=seed, scored=log_probs, marks=marks[spec]))
        for index, fallback in zip(instructed, requests[len(prompts) :], strict=True):
            self.requests[index] = with_fallback(self.requests[index], fallback)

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

    def as_it_comes(self) -> Iterator[str]:
        """The pieces of the only prompt's output."""
        shown, (request,) = "", self.requests
        fallback = request.fallback and request.fallback._replace(streamed=True)
        self.requests = [request._replace(streamed=True, fallback=fallback)]
        for done in self.run():
            if len(done.text) > len(shown) and done.text.startswith(shown):
                yield done.text[len(shown) :]
                shown = done.text


def _instructed(
    model: LanguageModel,
    prompts: Sequence[AnyPrompt],
    specs: Sequence[EditSpec | None],
    chat: bool,
    think: bool,
) -> dict[int, list[int]]:
    """The prompts with their controls' instructions, where there is one and it fits."""
    texts = {
        index: rewritten(prompt, functools.partial(fill_template, spec.instruction))
        for index, (prompt, spec) in enumerate(zip(prompts, specs, strict=True))
        if spec and spec.instruction and not speaks_of_code(last_message(prompt))
    }
    encoded = zip(texts, model.tokenizer.encode(list(texts.values()), chat, think), strict=True)
    return {index: tokens for index, tokens in encoded if len(tokens) <= model.longest_input}


def stream(
    model: LanguageModel,
    prompts: GivenPrompt | Sequence[GivenPrompt],
    control: Control | None = None,
    lang: Lang | Sequence[Lang] = None,
    decoding: Decoding | None = None,
    *,
    edits: Edits = None,
    log_probs: bool = False,
    system: str | None = None,
    chat: bool | None = None,
    think: bool = False,
    batch_size: int | None = None,
    allow_other_weights: bool = False,
) -> Iterator[tuple[int, Output]]:
    """Yields each prompt's index and output as it finishes.

    Args:
        prompts: texts, or lists of messages with a `role` and a `content`.
        control: from `find_control` or `load_control`. Without one, nothing is steered.
        lang: a language or a `Steering` for all prompts, or a list with one for each, in which None
            leaves a prompt unsteered. A control with a single language needs none. "auto" is the
            language of the last user message.
        system: a system message for the prompts that have none.
        edits: a list of edits for all prompts, or a list with such a list for each.
        log_probs: give each output its `tokens` and their `log_probs`, which are the model's own,
            before any penalty or temperature.
        chat: wrap each prompt in the model's chat template, as a user's turn. By default that is
            done if the control was found so.
        think: let a reasoning model think first, in the chat template.
        batch_size: rows decoded together. The default suits the device and its free memory.
        allow_other_weights: accept a control found on another model of the same shape.
    """
    job = Job(
        model,
        prompts,
        control,
        lang,
        decoding,
        edits=edits,
        log_probs=log_probs,
        system=system,
        chat=chat,
        think=think,
        allow_other_weights=allow_other_weights,
    )
    return all_outputs((done.request, done.output) for done in job.run(batch_size=batch_size))


def stream_text(
    model: LanguageModel,
    prompt: GivenPrompt,
    control: Control | None = None,
    lang: Lang = None,
    decoding: Decoding | None = None,
    **options: Any,
) -> Iterator[str]:
    """Yields one prompt's output in pieces, as it is written. The options are those of `stream`."""
    return Job(model, [prompt], control, lang, decoding, **options).as_it_comes()


def _in_order[**Arguments](
    finishing: Callable[Arguments, Iterator[tuple[int, Output]]],
) -> Callable[Arguments, list[Output]]:
    @functools.wraps(finishing, assigned=())
    def generate(*arguments: Arguments.args, **options: Arguments.kwargs) -> list[Output]:
        """Each prompt's output, in order. The arguments are those of `stream`."""
        return [output for _, output in sorted(finishing(*arguments, **options))]

    return generate


generate = _in_order(stream)
