"""`langdims generate`."""

from pathlib import Path

from absl import flags

from langdims_jax.cli import options
from langdims_jax.errors import InputError, require_range
from langdims_jax.runtime.decoding import Decoding


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values)
    define, text = options.definer(values), flags.DEFINE_string
    integer, real = flags.DEFINE_integer, flags.DEFINE_float
    define(text, "prompts", None, "A text file with a prompt a line, or a table with `prompt`.")
    define(flags.DEFINE_multi_string, "prompt", None, "A prompt; repeatable.")
    define(text, "template", None, "Put each prompt, or `source`, into plain, paper or this text.")
    define(
        text,
        "source_lang",
        None,
        "The language that a named template speaks of. Default: the control's.",
    )
    define(flags.DEFINE_bool, "chat", False, "Wrap each prompt in the model's chat template.")
    define(text, "out", None, "The JSON Lines file to write. Without it, outputs are printed.")
    options.define_control_flags(values)
    options.define_decoding_flags(values, Decoding())
    define(real, "temperature", Decoding.temperature, "0 is greedy; above it, tokens are sampled.")
    define(integer, "top_k", Decoding.top_k, "Sample from this many tokens. 0 is all.")
    define(real, "top_p", Decoding.top_p, "Sample from the tokens that hold this much probability.")
    define(integer, "seed", Decoding.seed, "With the prompt, fixes the sample.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model")
    if bool(values.prompts) == bool(values.prompt):
        raise InputError("Give either --prompts or --prompt.")
    overrides = options.control_overrides(values)
    if values.batch_size is not None:
        require_range("batch_size", values.batch_size, 1)
    given = options.fields_of(Decoding, values)
    given["stop"] = [options.with_newlines(text) for text in values.stop or ()]
    decoding = Decoding(**given)
    template = values.template and options.with_newlines(values.template)

    from langdims_jax.data.prompts import read_prompts
    from langdims_jax.data.tables import Row

    columns = ("source", "prompt") if template else ("prompt",)
    if values.prompts:
        rows = read_prompts(options.as_path(values.prompts), columns)
    else:
        typed = enumerate(values.prompt, 1)
        rows = [Row(Path("--prompt"), number, {columns[0]: text}) for number, text in typed]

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
        resumed = table.run_to_file(out, values.flag_values_dict(), values.batch_size, bar.update)
        return {"n": len(rows), "out": str(out), "resumed": resumed}


def render(result: options.Result) -> str:
    if "rows" in result:
        return "\n".join(row["output"] for row in result["rows"])
    resumed = f" ({result['resumed']} were there already)" if result["resumed"] else ""
    return f"{result['out']} holds {result['n']} generations{resumed}."
