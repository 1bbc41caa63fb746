"""`langdims generate`."""

from absl import flags

from langdims_jax.cli import options
from langdims_jax.runtime.decoding import Decoding


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values)
    define, text = options.definer(values), flags.DEFINE_string
    integer, real = flags.DEFINE_integer, flags.DEFINE_float
    options.define_prompt_flags(values)
    define(text, "template", None, "Put each prompt, or `source`, into plain, paper or this text.")
    define(
        text,
        "source_lang",
        None,
        "The language that a named template speaks of. Default: the control's.",
    )
    define(flags.DEFINE_bool, "chat", False, "Wrap each prompt in the model's chat template.")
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
    rows = options.prompt_rows(values, ("source", "prompt") if template else ("prompt",))

    from tqdm import tqdm

    from langdims_jax.steering.control import load_control
    from langdims_jax.steering.prompt_table import PromptTable

    control = load_control(options.as_path(values.control)) if values.control else None
    table = PromptTable(
        options.open_model(values),
        rows,
        control,
        decoding,
        lang=values.lang,
        overrides=overrides,
        template=template,
        source_lang=values.source_lang,
        chat=values.chat,
        allow_other_weights=values.allow_other_weights,
    )
    with tqdm(total=len(rows), unit="prompt", disable=len(rows) == 1) as bar:
        if not values.out:
            return {"n": len(rows), "rows": table.run(values.batch_size, bar.update)}
        out = options.as_path(values.out)
        resumed = table.run_to_file(out, options.given_flags(values), values.batch_size, bar.update)
        return {"n": len(rows), "out": str(out), "resumed": resumed}


def render(result: options.Result) -> str:
    if "rows" in result:
        return "\n".join(row["output"] for row in result["rows"])
    resumed = f" ({result['resumed']} were there already)" if result["resumed"] else ""
    return f"{result['out']} holds {result['n']} generations{resumed}."
