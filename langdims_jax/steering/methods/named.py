"""The baseline that edits no state, and names the language in the prompt."""

from langdims_jax.data.languages import language_name
from langdims_jax.steering.control import NO_EDIT, LanguageControl
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.templates import template_text


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    text = template_text(measured.prompter.named_template, measured.prompter.source_lang)
    return NO_EDIT.having(template=text.replace("{language}", language_name(cell.lang)))


METHOD = Method("Language named in the prompt", derive, rank=1, names_language=True)
