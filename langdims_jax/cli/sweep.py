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
    "layers": (
        int,
        "Try these layers, such as 16,19 or 12:30:2, which includes 30. Default: five upper ones.",
    ),
    "alphas": (
        float,
        "Try these strengths, such as 0.2,0.4 or 0.1:1:0.1. Default: some that suit each "
        "layer's scale.",
    ),
    "ks": (int, "Try these numbers of dimensions. Default: a tenth of the model's width."),
    "anchors": (
        int,
        "The monolingual setting compares the last layer with these. Default: 5/8 of the depth.",
    ),
    "sentences": (
        int,
        f"Take the mean states over so many sentences. Default: {Recipe.sentences}.",
    ),
    "seeds": (int, "Repeat with these seeds, each of which draws other sentences. Default: 0."),
    "neuron_ks": (
        int,
        "Try these numbers of neurons. Default: the published one, or some around it.",
    ),
    "neuron_alphas": (
        float,
        "Try these strengths for the neuron methods. Default: 1, or some around it.",
    ),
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
    "test": (
        list,
        "Test on these corpora, tables or questions, or on flores200, iwslt17, wmt or "
        "other sacrebleu sets.",
    ),
    "test_sentences": (
        int,
        "Take this many sentences from each test set. Default: 100 of a public set, and else all.",
    ),
    "validation": (
        list,
        "Choose settings on these sets. Default: sentences that are held out of the corpus.",
    ),
    "source_field": (Task.source_field, "A test table's column for {source}."),
    "reference_field": (Task.reference_field, "A test table's column of right answers."),
    "lid_model": (
        str,
        "Identify languages with this fastText model, such as lid.176.bin. Default: lid.176.ftz.",
    ),
    "cost_sentences": (
        Task.cost_sentences,
        "Measure what steering costs in perplexity on this many test sentences. 0 skips it.",
    ),
    "ask_in_source": (False, "Ask a folder's questions in the source language, not the target."),
    "judge": (Task.judge, "The sentence encoder for the relevance of answers to open prompts."),
    "methods": (list, f"Compare these methods. Default: all of {', '.join(method_names())}."),
    "settings": (
        list,
        "Run the paper's method as parallel, monolingual or both. Default: parallel, or "
        "both without --methods.",
    ),
    "setting": (Alias("settings"), ""),
    **{name: (str, text) for name, (_, text) in _NUMBER_AXES.items()},
    "select": (
        bool,
        "Choose settings on validation sentences. Default: unless layers and alphas are listed.",
    ),
    "adaptive": (Grid.adaptive, "While choosing, drop hopeless settings early."),
    "budget": (
        int,
        "Each method tries this many settings. Default: 3 for each layer, K and anchor.",
    ),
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
