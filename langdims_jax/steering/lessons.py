"""What a control is distilled from: the model's own answers to prompts that name the language."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.data.examples import Example
from langdims_jax.data.languages import language_name
from langdims_jax.metrics.scores import Judge
from langdims_jax.runtime.engine import Completion, Request, complete
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.templates import fill_template, template_fields

_ANSWER_TOKENS = 32
_FEWEST_GOOD = 8
logger = logging.getLogger(__name__)


class Lesson(NamedTuple):
    prompt: list[int]
    named_prompt: list[int]
    answer: list[int]


def prompts_of(
    model: LanguageModel, recipe: Recipe, code: str, examples: Sequence[Example], named: bool
) -> list[list[int]]:
    """It loads no weights, and refuses what the model cannot read."""
    template = recipe.named_template if named else recipe.template
    prompts = [
        fill_template(
            template,
            each.source,
            code,
            source_lang=recipe.source_lang,
            fields=template_fields(template, each.row),
        )
        for each in examples
    ]
    return model.encode(prompts, recipe.chat, [each.place for each in examples])


def gather_lessons(
    model: LanguageModel,
    recipe: Recipe,
    examples: Mapping[str, Sequence[Example]],
    judge: Callable[[str], Judge],
) -> dict[str, list[Lesson]]:
    """All languages share one batch. An answer in another language, or one that loops, gives way
    to the example's reference, or is left out."""
    asked = [
        (code, example, Lesson(prompt, named, []))
        for code, own in examples.items()
        for example, prompt, named in zip(
            own, *(prompts_of(model, recipe, code, own, x) for x in (False, True)), strict=True
        )
    ]
    logger.info("Answering %d prompts that name the language", len(asked))
    requests = [Request(lesson.named_prompt, _ANSWER_TOKENS) for _, _, lesson in asked]
    decoding = dataclasses.replace(recipe.decoding, max_new_tokens=_ANSWER_TOKENS)
    good, poor = ({code: list[Lesson]() for code in examples} for _ in range(2))
    for done in sorted(complete(model, requests, decoding)):
        code, example, lesson = asked[done.request]
        answer, judged = (
            _tokens(model, done, decoding.stop),
            judge(code)(done.text, None, example.source),
        )
        is_good = judged.success and set(judged.failures) <= {"too_short"}  # answers are cut
        if not is_good and example.reference:
            space = "" if recipe.chat else " "
            encoding = model.tokenizer.pipeline.encode(
                space + example.reference, add_special_tokens=False
            )
            answer, is_good = encoding.ids[:_ANSWER_TOKENS], True
        room = model.longest_input - max(len(lesson.prompt), len(lesson.named_prompt))
        (good if is_good else poor)[code].append(lesson._replace(answer=answer[:room]))
    for code, lessons in good.items():
        if len(lessons) < min(_FEWEST_GOOD, len(examples[code])):
            logger.warning("The model seldom answers in %s when told to.", language_name(code))
            lessons += poor[code]
    return good


def _tokens(model: LanguageModel, done: Completion, stops: Sequence[str]) -> list[int]:
    """Without a stop string's token, since nothing is predicted after it."""
    last = model.tokenizer.decode(done.tokens[-1:])
    return done.tokens[: -1 if any(stop in last for stop in stops) else None]
