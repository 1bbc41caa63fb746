"""`langdims translate`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import generations, options
from langdims_jax.cli.flag_table import Flags

_SEARCH = ("max_new_tokens", "num_beams", "length_penalty")


FLAGS: Flags = {
    **options.model_flags(),
    **generations.FLAGS,
    "out": (
        str,
        "A JSON Lines file, or an .xlsx sheet to correct. Without it, outputs are printed.",
    ),
    "system": (
        str,
        "Give the text of the network, draft or gloss. Default: the one that validation chose.",
    ),
    "source_field": (
        str,
        "Translate this column. Default: prompt, source or the one named for the language.",
    ),
    "prefix": (str, "Put this before each text. Default: the model's task token."),
    "max_new_tokens": (
        int,
        "Cut an output at this many tokens. Default: the model's limit, or 128.",
    ),
    "num_beams": (
        int,
        "Search with this many beams, where 1 is greedy. Default: the model's number, or 1.",
    ),
    "length_penalty": (float, "Above 0, beams favour longer outputs."),
    "batch_size": (int, "Decode this many texts together. The default suits the device."),
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model")

    from langdims_jax.data.languages import closest_names
    from langdims_jax.finetune.translator.translation import Translation, source_language
    from langdims_jax.store.identity import digest

    model = ld.TranslationModel(values.model, **options.model_options(values))
    given = values.source_field
    columns, lang = ([given], None) if given else (["prompt", "source"], source_language(model))
    is_sheet = (values.out or "").lower().endswith(".xlsx")
    rows, texts = generations.read_rows(values, columns, lang, is_sheet), []
    for row in rows:
        names = [*columns, *(closest_names(lang, row.columns) if lang else ())]
        texts.append(
            row.required_text(next((x for x in names if row.value(x) is not None), names[0]))
        )
    search: options.Result = {name: values[name].value for name in _SEARCH}
    places, system = [row.place for row in rows], values.system and values.system.strip().lower()
    job = Translation(model, texts, prefix=values.prefix, system=system, places=places, **search)
    job.explain()
    if is_sheet:
        from langdims_jax.finetune.translator.sheet import write_sheet

        cut = write_sheet(out := options.as_path(values.out), job, values.batch_size)
        return {"n": len(rows), "sheet": str(out), "cut": generations.report_cut(cut, len(rows))}
    settings = job.settings | {"prompts": digest([row.fields for row in rows])}
    return generations.complete_rows(values, rows, model, settings, job.run)


def render(result: options.Result) -> str:
    if "sheet" in result:
        return f"{result['sheet']} holds {result['n']} translations. Correct its second column."
    return generations.render(result)
