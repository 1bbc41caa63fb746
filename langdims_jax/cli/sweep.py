"""`langdims sweep`."""

import functools

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options, recipe_flags
from langdims_jax.cli.flag_table import Alias, Flags
from langdims_jax.errors import InputError
from langdims_jax.runtime.decoding import PAPER_DECODING, Decoding
from langdims_jax.steering.methods import method_names
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.search.grid import Cell, Grid
from langdims_jax.steering.sweeps.task import Task

_NUMBER_AXES = {
    "layers": (int, "Such as 16,19 or 12:30:2, which includes 30. Default: five."),
    "alphas": (float, "Such as 0.2,0.4 or 0.1:1:0.1. Default: from each layer's scale."),
    "ks": (int, "How many dimensions. Default: a tenth of the width."),
    "anchors": (int, "The monolingual setting's layers. Default: 5/8 of the depth."),
    "sentences": (int, f"How many the means are taken over. Default: {Recipe.sentences}."),
    "seeds": (int, "Each draws other sentences. Default: 0."),
    "neuron_ks": (int, "The neuron methods' counts. Default: as published, or around that."),
    "neuron_alphas": (float, "The neuron methods' alphas. Default: 1, or around that."),
}
_SHOWN_ROWS = 30
_OF_REQUESTS = (
    {"acc": "ACC", "correct": "right answer", "both_right": "both right"},
    {"acc": "ACC", "relevance": "relevance", "steering_score": "harmonic mean"},
)


FLAGS: Flags = {
    **options.model_flags(),
    **recipe_flags.flags_with(template="paper"),
    "out": (str, "The folder for results.csv, generations.jsonl and report.html."),
    "test": (list, "Corpora, tables, questions, flores200, iwslt17, wmt or other sacrebleu sets."),
    "test_sentences": (int, "From each set. Default: 100 of a public one, else all."),
    "validation": (list, "Sets to choose settings on. Default: held out of the corpus."),
    "source_field": (Task.source_field, "A test table's column for {source}."),
    "reference_field": (Task.reference_field, "A test table's column of right answers."),
    "lid_model": (str, "A fastText model such as lid.176.bin. Default: lid.176.ftz."),
    "cost_sentences": (Task.cost_sentences, "Test sentences for perplexity and KL. 0 is none."),
    "ask_in_source": (False, "Ask a folder's questions in the source language, not the target."),
    "judge": (Task.judge, "The sentence encoder for the relevance of answers to open prompts."),
    "methods": (list, f"Default: all of {', '.join(method_names())}."),
    "settings": (list, "parallel, monolingual. Default: parallel; with all methods, both."),
    "setting": (Alias("settings"), ""),
    **{name: (str, text) for name, (_, text) in _NUMBER_AXES.items()},
    "select": (
        bool,
        "Choose settings on validation sentences. Default: unless layers and alphas are listed.",
    ),
    "adaptive": (Grid.adaptive, "While choosing, drop hopeless settings early."),
    "budget": (int, "Settings for each method to try. Default: 15 without lists."),
    "generate": (True, "With --nogenerate, only find and compare dimensions."),
    **options.decoding_flags(PAPER_DECODING),
}


def choices(values: flags.FlagValues) -> tuple[Task, Grid, Recipe, Decoding]:
    options.require(values, "model", "corpus", "langs", "out")
    given = options.fields_of(Grid, values)
    for name, (kind, _) in _NUMBER_AXES.items():
        given[name] = None if given[name] is None else options.numbers(name, given[name], kind)
    for name in ("methods", "settings"):
        given[name] = given[name] and [each.casefold() for each in given[name] if each]
    grid, recipe = Grid(**given), recipe_flags.recipe_from(values, without=("setting", "sentences"))
    task = Task(**options.fields_of(Task, values)) if values.generate else Task()
    if values.generate and not task.test:
        raise InputError("Give --test.")
    stop = [options.with_newlines(text) for text in values.stop if text]
    return task, grid, recipe, Decoding(values.max_new_tokens, stop, values.repetition_penalty)


def run(values: flags.FlagValues) -> options.Result:
    task, grid, recipe, decoding = choices(values)

    from tqdm import tqdm

    from langdims_jax.hardware.hosts import is_leader
    from langdims_jax.steering.search.choosing import TEST
    from langdims_jax.steering.search.corpora import language_codes, open_corpus
    from langdims_jax.steering.sweeps.results import results

    codes = language_codes(values.langs)
    methods = grid.methods or method_names()
    corpus = open_corpus(values.corpus, codes, recipe, methods, values.split)
    folder = ld.sweep(
        options.open_model(values),
        corpus,
        task,
        codes,
        options.as_path(values.out),
        grid,
        recipe,
        decoding,
        batch_size=values.batch_size,
        progress=functools.partial(tqdm, unit="prompt", mininterval=1),
    )
    if not is_leader():
        return {}
    tested = [row for row in results(folder, [TEST]) if row["chosen"] or not folder.selects]
    return {"out": str(folder.path), "report": str(ld.write_report(folder)), "results": tested}


def render(result: options.Result) -> str:
    from langdims_jax.metrics.scores import HEADLINE

    used = {key for row in result["results"] for key in row if row[key] is not None}
    columns = [key for key in (*Cell._fields, "n") if key in used]
    scores = next((x for x in _OF_REQUESTS if x.keys() <= used), HEADLINE)
    rows = [
        [
            *("" if row[key] is None else str(row[key]) for key in columns),
            *(f"{row[key]:.1f}" for key in scores),
        ]
        for row in result["results"]
    ]
    lines = []
    if 0 < len(rows) <= _SHOWN_ROWS:
        rows.insert(0, [*columns, *scores.values()])
        lines = options.aligned(rows)
    return "\n".join(
        [*lines, f"{len(result['results'])} settings are tested. See {result['report']}."]
    )
