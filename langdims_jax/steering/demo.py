"""The main job in small: find a control on the built-in sample, and steer its other sentences."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from langdims_jax.data.corpus import read_corpus
from langdims_jax.data.downloads import SAMPLE
from langdims_jax.data.languages import ENGLISH, language_name
from langdims_jax.metrics.scores import Scores, score
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control
from langdims_jax.steering.generation import generate
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.search.corpora import language_codes
from langdims_jax.steering.search.find import find_control
from langdims_jax.steering.templates import fill_template

TESTED = 6  # the sample's last sentences, whatever the model makes of them
_DECODING = Decoding(max_new_tokens=32, stop="\n", repetition_penalty=1.1)


class Demonstration(NamedTuple):
    control: Control
    outputs: dict[str, dict[str, str]]  # by source, and then by what steered it
    scores: dict[str, Scores]  # by what steered them


def demonstrate(
    model: LanguageModel, langs: Sequence[str], recipes: Mapping[str, Recipe]
) -> Demonstration:
    """Each recipe's key follows a language's name in the labels. The first gives the control."""
    codes = language_codes(langs)
    lines = read_corpus(SAMPLE, [ENGLISH, *codes]).lines
    seen, sources = {x: own[:-TESTED] for x, own in lines.items()}, lines[ENGLISH][-TESTED:]
    prompts, controls = [fill_template("plain", source) for source in sources], list[Control]()
    columns, scores = dict[str, Sequence[str]](), dict[str, Scores]()
    for label, recipe in recipes.items():
        steered = [*[None] * (not controls), *codes]
        controls.append(find_control(model, seen, codes, recipe, cost_sentences=0))
        each = [code for code in steered for _ in prompts]
        outputs = generate(model, prompts * len(steered), controls[-1], each, _DECODING)
        for number, code in enumerate(steered):
            name = language_name(code) + label if code else "unsteered"
            columns[name] = outputs[number * TESTED : (number + 1) * TESTED]
            if code:
                scores[name] = score(columns[name], code, lines[code][-TESTED:], sources)
    table = {
        x: {name: own[n].strip() for name, own in columns.items()} for n, x in enumerate(sources)
    }
    return Demonstration(controls[0], table, scores)
