"""`langdims score`."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Choice, Flags
from langdims_jax.data.rows import Row
from langdims_jax.errors import InputError
from langdims_jax.steering.recipe import JUDGE, TASKS

_LABELS = {
    "acc": "ACC",
    "reference_acc": "ACC of refs",
    "bleu": "BLEU",
    "acc_x_bleu": "A×B",
    "corpus_bleu": "corpus BLEU",
    "chrf": "chrF",
    "pass_rate": "pass rate",
    "passed": "passed %",
    "skipped": "skipped %",
    "on_topic": "on topic %",
    "relevance": "relevance",
    "steering_score": "harm. mean",
    "empty": "empty %",
    "looping": "looping %",
    "copied": "copied %",
    "too_short": "too short %",
    "cut": "cut %",
}


FLAGS: Flags = {
    "generations": (str, "What `generate` wrote, another table, or an output a line."),
    "references": (list, "Text files with each output's reference on its line."),
    "lang": (str, "The wanted language, for rows with no `lang` of their own."),
    "task": (
        Choice(TASKS, TASKS[0]),
        "The kind of output. For chat, each line's language is checked.",
    ),
    "output_field": ("output", "The field with the model's text."),
    "reference_field": ("reference", "The field with the right translation."),
    "source_field": (
        "source",
        "Outputs that copy this field count as failures. Without it, `prompt` is used.",
    ),
    "answers": (list, "Files with more gold answers, such as another language's, matched by `id`."),
    "compare": (list, "Other generations for the same questions, such as the unsteered model's."),
    "relevance": (False, "With --task=chat, also judge whether answers are about their prompts."),
    "judge": (JUDGE, "The sentence encoder that judges relevance."),
    "corpus": (
        str,
        "Learn a language that fastText misses from this corpus. Default: from the references.",
    ),
    "lid_model": (
        str,
        "Identify languages with this fastText model, such as lid.176.bin. Default: lid.176.ftz.",
    ),
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "generations")

    from langdims_jax.data.languages import language_code
    from langdims_jax.data.prompts import row_language
    from langdims_jax.store.generations import Output
    from langdims_jax.store.identity import versions

    default = language_code(values.lang) if values.lang else None
    rows, references = _read(values, values.generations)
    if values.relevance and values.task != "chat":
        raise InputError("--relevance judges answers to open prompts; give --task=chat.")
    langs = [row_language(row) or default for row in rows]
    if None in langs:
        raise InputError(f"{rows[langs.index(None)].place} has no `lang`; give --lang.")
    if default and (others := sum(lang != default for lang in langs)):
        logging.getLogger(__name__).warning("%d rows are scored in their own `lang`.", others)
    outputs, codes = [x.required_text(values.output_field) for x in rows], list(filter(None, langs))
    reasons = [row.text("finish_reason") for row in rows]
    if all(reasons):
        outputs = list(map(Output, outputs, filter(None, reasons), strict=True))
    prompts = [row.text("prompt") or _last_message(row) for row in rows]
    judging = {
        "corpus": values.corpus,
        "lid_model": values.lid_model and options.as_path(values.lid_model),
    }
    scores: Any
    if values.task == "chat":
        scores = ld.score_answers(outputs, codes, prompts, **judging)
    else:
        references = references or _column(rows, values["reference_field"])
        sources = _column(rows, values["source_field"], several=False)
        scores = ld.score(outputs, codes, references, sources, prompts=prompts, **judging)
    about = {"flags": options.given_flags(values), "versions": versions()}
    result = dataclasses.asdict(scores) | _score_questions(values, rows, codes, judging)
    if values.relevance:
        from langdims_jax.steering.measure.relevance import with_language_success

        if not all(prompts):
            raise InputError(f"{rows[prompts.index('')].place} has no `prompt` to judge it by.")
        found = ld.relevance(outputs, prompts, values.judge).tolist()
        result |= with_language_success(scores.passed, found)
    return result | about


def _last_message(row: Row) -> str:
    from langdims_jax.data.conversations import last_message
    from langdims_jax.data.prompts import row_prompt

    try:
        return last_message(row_prompt(row, "prompt", with_system=False))
    except InputError:  # a row needs no prompt to be scored
        return ""


def _score_questions(
    values: flags.FlagValues, rows: Sequence[Row], codes: Sequence[str], judging: dict[str, Any]
) -> options.Result:
    """Nothing, unless there are gold answers."""
    from langdims_jax.data.gold import by_id, gold_answers
    from langdims_jax.data.prompts import read_columns

    field, golds = values.output_field, list(map(gold_answers, rows))
    if field.casefold() in ("answer", "answers"):  # that column holds the outputs themselves
        golds = [[] for _ in rows]
    for file in values.answers or ():
        more = by_id(read_columns(options.as_path(file), ["id", "answer"]))
        for own, row in zip(golds, rows, strict=True):
            if (key := row.required_text("id")) not in more:
                raise InputError(f"{file} has no question with the `id` of {row.place}.")
            own += gold_answers(more[key])
    if not any(golds):
        if values.compare:
            raise InputError("--compare needs gold answers, in a column `answer` or in --answers.")
        return {}
    baselines = {}
    for file in values.compare or ():
        others = _read(values, file)[0]
        asked, own_asked = (
            [(x.text("id"), gold_answers(x)) for x in each] for each in (others, rows)
        )
        if asked != own_asked:
            raise InputError(f"{file} does not hold the same questions in the same order.")
        baselines[file] = [row.required_text(field) for row in others]
    outputs = [row.required_text(field) for row in rows]
    found = ld.score_questions(outputs, codes, golds, baselines=baselines, **judging)

    def plain(estimates: dict[str, Any]) -> options.Result:
        ends = ("", "_low", "_high")
        return {
            f"{x}{end}": n for x, own in estimates.items() for end, n in zip(ends, own, strict=True)
        }

    own_scores = plain({"correct": found.correct, "both_right": found.both_right})
    return own_scores | {
        "questions": found.n,
        "baselines": {x: plain(y) for x, y in found.baselines.items()},
    }


def _read(values: flags.FlagValues, name: str) -> tuple[list[Row], list[Any] | None]:
    """The rows, and the references of each if they have files of their own."""
    from langdims_jax.data.formats.records import read_json
    from langdims_jax.data.prompts import has_header, read_columns
    from langdims_jax.data.tables import is_table
    from langdims_jax.data.text import read_lines
    from langdims_jax.store.generations import is_unfinished
    from langdims_jax.store.record import record_path

    path, field = options.as_path(name), values.output_field
    files = list(map(options.as_path, values.references or ()))
    if is_unfinished(path):
        raise InputError(f"{path} is unfinished. Run its generate command again to complete it.")
    if record_path(path).exists():
        rows = list(read_json(path))
    elif is_table(path) or has_header(path, [field]):
        rows = read_columns(path, [field])
    else:  # a blank line is an empty output
        lines = read_lines(path, at_least=len(read_lines(files[0])) if files else 0)
        if lines and lines[0].startswith('{"'):
            raise InputError(f"{path} seems to hold JSON Lines; name it {path.stem}.jsonl.")
        rows = [Row(path, number, {field: line}) for number, line in enumerate(lines, 1)]
    if not rows:
        raise InputError(f"{path} is empty.")
    streams = [read_lines(file, at_least=len(rows)) for file in files]
    for file, lines in zip(files, streams, strict=True):
        if len(lines) != len(rows):
            raise InputError(f"{path} has {len(rows)} outputs, but {file} has {len(lines)} lines.")
    return rows, list(zip(*streams, strict=True))


def _column(rows: Sequence[Row], flag: flags.Flag, several: bool = True) -> list[Any] | None:
    """None if no row has the field and it was not asked for."""
    name = str(flag.value)
    if all(row.value(name) is None for row in rows):
        return [rows[0].required_text(name)] if flag.present else None
    return [
        row.value(name) if several and isinstance(row.value(name), list) else row.text(name)
        for row in rows
    ]


def render(result: options.Result) -> str:
    known = [key for key in _LABELS if result.get(key) is not None]
    lines = [
        f"{'outputs':<12}{result['n']:>7}",
        *(f"{_LABELS[k]:<12}{result[k]:7.2f}" for k in known),
        f"The language was identified by {result['identifier']}.",
    ]
    if "both_right" in result:
        shares = "right answer {correct:.1f}; right language too {both_right:.1f} "
        shares += "({both_right_low:.1f} to {both_right_high:.1f})"
        lead = ". The outputs lead it by {lead:+.1f} ({lead_low:+.1f} to {lead_high:+.1f})."
        lines.append(f"Of {result['questions']} questions: {shares.format(**result)}.")
        lines += [f"{x}: {(shares + lead).format(**y)}" for x, y in result["baselines"].items()]
    elif result.get("bleu", 0) is None:
        lines.append("BLEU and chrF need references; give --references or --reference_field.")
    elif result.get("unreferenced"):
        lines.append(f"BLEU and chrF leave out {result['unreferenced']} rows with no reference.")
    return "\n".join(lines)
