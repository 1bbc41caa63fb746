"""`langdims generate`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import generations, options
from langdims_jax.cli.flag_table import Flags
from langdims_jax.runtime.decoding import Decoding

render = generations.render


FLAGS: Flags = {
    **options.model_flags(),
    **generations.FLAGS,
    "template": (str, "Put each prompt, or `source`, into plain, paper or this text."),
    "source_lang": (str, "The language that a named template speaks of. Default: the control's."),
    "think": (False, "Let a reasoning model think before it answers."),
    **options.CONTROL,
    **options.decoding_flags(Decoding()),
    "temperature": (Decoding.temperature, "0 is greedy; above it, tokens are sampled."),
    "top_k": (Decoding.top_k, "Sample from this many tokens. 0 is all."),
    "top_p": (Decoding.top_p, "Sample from the tokens that hold this much probability."),
    "seed": (Decoding.seed, "With the prompt, fixes the sample."),
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model")
    overrides = options.control_overrides(values)
    given = options.fields_of(Decoding, values)
    given["stop"] = [options.with_newlines(text) for text in values.stop or ()]
    decoding = Decoding(**given)
    template = values.template and options.with_newlines(values.template)
    rows = generations.read_rows(values, ("source", "prompt") if template else ("prompt",))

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
        chat=values.chat,
        think=values.think,
        allow_other_weights=values.allow_other_weights,
    )
    return generations.complete_rows(values, rows, model, table.settings, table.run)
