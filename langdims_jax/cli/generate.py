"""`langdims generate`."""

import sys

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import generations, options
from langdims_jax.cli.flag_table import Choice, Flags
from langdims_jax.errors import InputError
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.steering.recipe import STEER

FLAGS: Flags = {
    **options.model_flags(),
    **generations.FLAGS,
    "template": (str, "Put each prompt, or `source`, into plain, paper, named or this text."),
    "source_lang": (str, "The language that a named template speaks of. Default: the control's."),
    "system": (str, "A system message, for the prompts that have none."),
    "think": (False, "Let a reasoning model think before it answers."),
    **options.CONTROL,
    "steer": (
        Choice(STEER),
        "With on_drift, the control waits until an output leaves the language. The "
        "control sets the default.",
    ),
    "protect": (bool, "Pause in code, JSON, URLs and copied names. Default: the control's."),
    **options.decoding_flags(Decoding()),
    "temperature": (
        Decoding.temperature,
        "At 0 decoding is greedy, and above it tokens are sampled.",
    ),
    "top_k": (Decoding.top_k, "Sample from this many tokens. 0 is all."),
    "top_p": (Decoding.top_p, "Sample from the tokens that hold this much probability."),
    "log_probs": (False, "Add each output's tokens and their log-probabilities to its row."),
    "stream": (bool, "Print one prompt's output as it is written. Default: on a terminal."),
    "seed": (Decoding.seed, "The same seed and prompt give the same sample."),
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model")
    overrides = options.control_overrides(values) | {
        "steer": values.steer,
        "protect": values.protect,
    }
    if not values.control and (values.steer or values.protect):
        raise InputError("--steer and --protect say when a control acts; give --control.")
    given = options.fields_of(Decoding, values)
    given["stop"] = [options.with_newlines(text) for text in values.stop or ()]
    decoding = Decoding(**given)
    template = values.template and options.with_newlines(values.template)
    rows = generations.read_rows(
        values, ("source",) * bool(template) + ("prompt", "messages", "question")
    )
    can_stream = len(rows) == 1 and not (values.out or values.json or values.log_probs)
    if values.stream and not can_stream:
        raise InputError("--stream prints one prompt's text, without --out, --json or --log_probs.")
    if values.log_probs and not (values.out or values.json):
        raise InputError("--log_probs adds to each row, so give --out or --json.")
    edits, vector = options.vector_edits(values)

    from langdims_jax.steering.prompt_table import PromptTable

    control = ld.load_control(options.as_path(values.control)) if values.control else None
    table = PromptTable(
        model := options.open_model(values),
        rows,
        control,
        decoding,
        lang=values.lang,
        overrides=overrides,
        template=template,
        source_lang=values.source_lang,
        edits=edits,
        log_probs=values.log_probs,
        system=values.system and options.with_newlines(values.system),
        chat=values.chat,
        think=values.think,
        allow_other_weights=values.allow_other_weights,
    )
    if can_stream and (sys.stdout.isatty() if values.stream is None else values.stream):
        for piece in table.job.as_it_comes():
            print(piece, end="", flush=True)
        return {"rows": []}
    settings = dict(table.settings)
    if (
        vector or values.log_probs
    ):  # under a key that every stored record has, so that it is compared
        settings["steering"] = [settings["steering"], vector, values.log_probs]
    return generations.complete_rows(values, table.rows, model, settings, table.run)


render = generations.render
