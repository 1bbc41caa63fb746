"""`langdims translate`."""

from absl import flags

from langdims_jax.cli import generate, options

render = generate.render
_SEARCH = ("max_new_tokens", "num_beams", "length_penalty")


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values)
    options.define_prompt_flags(values)
    define, integer = options.definer(values), flags.DEFINE_integer
    define(flags.DEFINE_string, "prefix", None, "Put before each text. Default: the task token.")
    define(integer, "max_new_tokens", None, "The longest output. Default: the model's, or 128.")
    define(integer, "num_beams", None, "1 is greedy. Default: the model's, or 1.")
    define(flags.DEFINE_float, "length_penalty", None, "Above 0, beams favour longer outputs.")
    define(integer, "batch_size", None, "Texts decoded together. The default suits the device.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model")
    rows = options.prompt_rows(values, ("prompt", "source"))
    texts = [row.text("source" if row.text("prompt") is None else "prompt") or "" for row in rows]

    from tqdm import tqdm

    from langdims_jax.finetune.translation import Translation
    from langdims_jax.runtime.outputs import digest, write_rows
    from langdims_jax.runtime.t5_model import TranslationModel

    model = TranslationModel(values.model, **options.model_options(values))
    search: options.Result = {name: values[name].value for name in _SEARCH}
    places, fields = [row.place for row in rows], [row.fields for row in rows]
    job = Translation(model, texts, prefix=values.prefix, places=places, **search)
    if not values.out:
        done = sorted(job.run(batch_size=values.batch_size))
        return {"n": len(rows), "rows": [fields[n] | {"output": output} for n, output in done]}
    with tqdm(total=len(rows), unit="text", disable=len(rows) == 1) as bar:
        resumed = write_rows(
            out := options.as_path(values.out),
            fields,
            job.settings | {"prompts": digest(fields)},
            {"model": model.describe(), "flags": options.given_flags(values)},
            lambda missing: job.run(missing, values.batch_size),
            bar.update,
        )
    return {"n": len(rows), "out": str(out), "resumed": resumed}
