"""What a control is distilled from: the model's own answers to prompts that name the language."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.data.examples import Example
from langdims_jax.data.languages import language_name
from langdims_jax.metrics.scores import Judge
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.generate.requests import Completion, Request
from langdims_jax.runtime.model import LanguageModel

_ANSWER_TOKENS = 32
_FEWEST_GOOD = 8
logger = logging.getLogger(__name__)


class TeacherOutput(NamedTuple):
    prompt: list[int]
    named_prompt: list[int]
    answer: list[int]


def teacher_outputs(
    model: LanguageModel,
    decoding: Decoding,
    chat: bool,
    prompts: Callable[[str, Sequence[Example], bool], list[list[int]]],
    examples: Mapping[str, Sequence[Example]],
    judge: Callable[[str], Judge],
) -> dict[str, list[TeacherOutput]]:
    """All languages share one batch. An answer in another language, or one that loops, gives way
    to the example's reference, or is left out."""
    asked = [
        (code, example, TeacherOutput(prompt, named, []))
        for code, own in examples.items()
        for example, prompt, named in zip(
            own, prompts(code, own, False), prompts(code, own, True), strict=True
        )
    ]
    logger.info("Answering %d prompts that name the language", len(asked))
    requests = [Request(output.named_prompt, _ANSWER_TOKENS) for _, _, output in asked]
    decoding = dataclasses.replace(decoding, max_new_tokens=_ANSWER_TOKENS)
    good, poor = ({code: list[TeacherOutput]() for code in examples} for _ in range(2))
    for done in sorted(complete(model, requests, decoding)):
        code, example, output = asked[done.request]
        answer = _tokens(model, done, decoding.stop)
        judged = judge(code)(done.text, None, example.source)
        is_good = judged.success and set(judged.failures) <= {"too_short"}  # answers are cut
        if not is_good and example.reference:
            reference = example.reference if chat else f" {example.reference}"
            encoding = model.tokenizer.pipeline.encode(reference, add_special_tokens=False)
            answer, is_good = encoding.ids[:_ANSWER_TOKENS], True
        room = model.longest_input - max(len(output.prompt), len(output.named_prompt))
        (good if is_good else poor)[code].append(output._replace(answer=answer[:room]))
    for code, outputs in good.items():
        if len(outputs) < min(_FEWEST_GOOD, len(examples[code])):
            logger.warning("The model seldom answers in %s when told to.", language_name(code))
            outputs += poor[code]
    return good


def _tokens(model: LanguageModel, done: Completion, stops: Sequence[str]) -> list[int]:
    """Without a stop string's token, since nothing is predicted after it."""
    last = model.tokenizer.decode(done.tokens[-1:])
    return done.tokens[: -1 if any(stop in last for stop in stops) else None]
