"""The baseline that edits no state, and names the language in the prompt."""

from langdims_jax.steering.control import NO_EDIT, LanguageControl
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.templates import with_language


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    text = with_language(measured.prompter.named_template, cell.lang, measured.prompter.source_lang)
    return NO_EDIT.having(template=text)


METHOD = Method("Language named in the prompt", derive, rank=1, names_language=True)
