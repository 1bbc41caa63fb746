"""`langdims score`."""

import dataclasses
import logging

from absl import flags

from langdims_jax.cli import options
from langdims_jax.errors import InputError
from langdims_jax.steering.recipe import TASKS

_LABELS = {
    "acc": "ACC",
    "bleu": "BLEU",
    "acc_x_bleu": "A×B",
    "corpus_bleu": "corpus BLEU",
    "chrf": "chrF",
    "pass_rate": "pass rate",
    "passed": "passed %",
    "skipped": "skipped %",
    "on_topic": "on topic %",
    "empty": "empty %",
    "looping": "looping %",
    "copied": "copied %",
    "too_short": "too short %",
}


def define_flags(values: flags.FlagValues) -> None:
    define, text = options.definer(values), flags.DEFINE_string
    define(text, "generations", None, "JSON Lines from `langdims generate`, or another table.")
    define(text, "lang", None, "The wanted language, for rows with no `lang` of their own.")
    define(flags.DEFINE_enum, "task", TASKS[0], TASKS, "For chat, the line-level pass rate.")
    define(text, "output_field", "output", "The field with the model's text.")
    define(text, "reference_field", "reference", "The field with the right translation.")
    define(text, "source_field", "source", "The field to detect copies of; failing that, `prompt`.")
    define(text, "lid_model", None, "A fastText model such as lid.176.bin. Default: lid.176.ftz.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "generations")

    from langdims_jax.data.languages import language_code
    from langdims_jax.data.prompts import read_columns, row_language
    from langdims_jax.metrics.answers import score_answers
    from langdims_jax.metrics.scores import score
    from langdims_jax.runtime.outputs import is_unfinished, versions

    path = options.as_path(values.generations)
    default = language_code(values.lang) if values.lang else None
    if is_unfinished(path):
        raise InputError(f"{path} is unfinished. Run its generate command again to complete it.")
    if not (rows := read_columns(path, [values.output_field])):
        raise InputError(f"{path} is empty.")

    def column(flag: str) -> list[str] | None:
        """A field that was asked for, or that any row has, must be in every row."""
        name = getattr(values, flag)
        used = values[flag].present or any(row.text(name) is not None for row in rows)
        return [row.required_text(name) for row in rows] if used else None

    langs = [row_language(row) or default for row in rows]
    if None in langs:
        raise InputError(f"{rows[langs.index(None)].place} has no `lang`; give --lang.")
    if default and (others := sum(lang != default for lang in langs)):
        logging.getLogger(__name__).warning("%d rows are scored in their own `lang`.", others)
    outputs, codes = (
        [row.required_text(values.output_field) for row in rows],
        list(filter(None, langs)),
    )
    prompts, lid_model = [row.text("prompt") for row in rows], values.lid_model
    lid_model = lid_model and options.as_path(lid_model)
    if values.task == "chat":
        asked = [prompt or "" for prompt in prompts]
        scores = dataclasses.asdict(score_answers(outputs, codes, asked, lid_model=lid_model))
    else:
        given = column("reference_field"), column("source_field")
        scores = dataclasses.asdict(
            score(outputs, codes, *given, prompts=prompts, lid_model=lid_model)
        )
    return {**scores, "flags": values.flag_values_dict(), "versions": versions()}


def render(result: options.Result) -> str:
    known = [key for key in _LABELS if result.get(key) is not None]
    lines = [
        f"{'outputs':<12}{result['n']:>7}",
        *(f"{_LABELS[k]:<12}{result[k]:7.2f}" for k in known),
    ]
    if result.get("bleu", 0) is None:
        lines.append("BLEU and chrF need references; name them with --reference_field.")
    return "\n".join(lines)
