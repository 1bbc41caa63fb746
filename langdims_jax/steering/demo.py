"""The main job in small: find dimensions on the built-in sample, then steer new sentences."""

from collections.abc import Sequence

from langdims_jax.data.downloads import SAMPLE
from langdims_jax.data.languages import language_name
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control
from langdims_jax.steering.generation import generate
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.search.find import find_control
from langdims_jax.steering.templates import fill_template

SOURCES = (  # none of them is in the sample
    "The museum is closed on Mondays.",
    "My brother lives in a small house near the sea.",
    "We need more time to finish the project.",
)
_DECODING = Decoding(max_new_tokens=32, stop="\n", repetition_penalty=1.1)


def demonstrate(
    model: LanguageModel, langs: Sequence[str], recipe: Recipe, compare: bool = False
) -> tuple[Control, dict[str, dict[str, str]]]:
    """The control, and for each source its output unsteered and in each language. With `compare`,
    a distilled control's output follows each."""
    controls = {"": (control := find_control(model, SAMPLE, langs, recipe))}
    if compare:
        distilling = Recipe("distilled", alpha=1, sentences=recipe.sentences)
        controls[", distilled"] = find_control(model, SAMPLE, langs, distilling)
    found: dict[tuple[str, str | None], dict[str, str]] = {}
    for label, each in controls.items():
        codes = [*control.languages] if label else [None, *control.languages]
        cells = [(source, code) for source in SOURCES for code in codes]
        prompts = [fill_template(recipe.template, source) for source, _ in cells]
        outputs = generate(model, prompts, each, [code for _, code in cells], _DECODING)
        for (source, code), output in zip(cells, outputs, strict=True):
            name = language_name(code) + label if code else "unsteered"
            found.setdefault((source, code), {})[name] = output.strip()
    table: dict[str, dict[str, str]] = {source: {} for source in SOURCES}
    for (source, _), named in found.items():
        table[source] |= named
    return control, table
