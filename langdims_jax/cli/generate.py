"""`langdims generate`."""

from absl import flags

from langdims_jax.cli import generations, options
from langdims_jax.runtime.decoding import Decoding

render = generations.render


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values)
    define, text = options.definer(values), flags.DEFINE_string
    integer, real = flags.DEFINE_integer, flags.DEFINE_float
    generations.define_flags(values)
    define(text, "template", None, "Put each prompt, or `source`, into plain, paper or this text.")
    define(
        text,
        "source_lang",
        None,
        "The language that a named template speaks of. Default: the control's.",
    )
    define(flags.DEFINE_bool, "think", False, "Let a reasoning model think before it answers.")
    options.define_control_flags(values)
    options.define_decoding_flags(values, Decoding())
    define(real, "temperature", Decoding.temperature, "0 is greedy; above it, tokens are sampled.")
    define(integer, "top_k", Decoding.top_k, "Sample from this many tokens. 0 is all.")
    define(real, "top_p", Decoding.top_p, "Sample from the tokens that hold this much probability.")
    define(integer, "seed", Decoding.seed, "With the prompt, fixes the sample.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model")
    overrides = options.control_overrides(values)
    given = options.fields_of(Decoding, values)
    given["stop"] = [options.with_newlines(text) for text in values.stop or ()]
    decoding = Decoding(**given)
    template = values.template and options.with_newlines(values.template)
    rows = generations.read_rows(values, ("source", "prompt") if template else ("prompt",))

    from langdims_jax.steering.control import load_control
    from langdims_jax.steering.prompt_table import PromptTable

    control = load_control(options.as_path(values.control)) if values.control else None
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
