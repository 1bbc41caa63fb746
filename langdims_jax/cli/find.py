"""`langdims find`."""

from absl import flags

from langdims_jax.cli import options, recipe_flags
from langdims_jax.cli.flag_table import Choice, Flags
from langdims_jax.steering.methods import get_method, method_names
from langdims_jax.steering.recipe import AUTO, COST_SENTENCES, SETTINGS, TASKS, Recipe

FLAGS: Flags = {
    **options.model_flags(),
    **recipe_flags.flags_with(Recipe.template),
    "out": (str, "The control file to write (safetensors)."),
    "method": (
        Choice([AUTO, *method_names()], Recipe.method),
        "The steering method. With auto, held-out sentences choose it.",
    ),
    "task": (
        Choice(TASKS, Recipe.task),
        "The kind of prompt to steer. For chat, --corpus holds prompts, or is left out.",
    ),
    "setting": (
        Choice(SETTINGS),
        "The kind of data for the paper's method: by default parallel, if the corpus has "
        "the source language.",
    ),
    "k": (
        int,
        "Edit this many dimensions or neurons. Default: a tenth of the model's width, "
        "for dimensions.",
    ),
    "layer": (int, "Edit after this block, counted from 1. Default: tuned."),
    "alpha": (float, "The strength, by which the control's values are multiplied. Default: tuned."),
    "anchor": (
        int,
        "The monolingual setting compares the last layer with this one. Default: 5/8 of the depth.",
    ),
    "sentences": (Recipe.sentences, "Take the mean states over this many sentences."),
    "cost_sentences": (
        COST_SENTENCES,
        "Measure what steering costs in perplexity on this many held-out sentences. 0 skips it.",
    ),
    "seed": (Recipe.seed, "The seed that draws the sentences."),
}


def run(values: flags.FlagValues) -> options.Result:
    if values.task == "chat":
        values.set_default("corpus", "questions")
    options.require(values, "model", "corpus", "langs", "out")
    recipe, out = recipe_flags.recipe_from(values), options.as_path(values.out)

    from langdims_jax.steering.search.corpora import language_codes, open_for_search
    from langdims_jax.steering.search.find import ControlSearch

    langs = language_codes(values.langs)
    corpus = open_for_search(values.corpus, langs, recipe, values.split)
    search = ControlSearch(options.open_model(values), corpus, langs, recipe, values.cost_sentences)
    control = search.run_to_file(out)
    method = control.record["settings"]["method"]
    languages = {
        code: {
            "method": (language.tuning or {}).get("method", method),
            "layers": sorted({layer for _, layer in language.by_place})
            if language.layer is None
            else [language.layer],
            "layer": language.layer,
            "alpha": language.alpha,
            "k": language.size,
            "barred": language.barred,
            "works": language.works,
            "tuning": language.tuning,
            "cost": language.cost,
        }
        for code, language in control.languages.items()
    }
    return {
        "out": str(out),
        "method": method,
        "setting": control.record["settings"]["setting"],
        "source_lang": control.source_lang,
        "languages": languages,
        "failed": [code for code, each in languages.items() if each["works"] is False],
    }


def render(result: options.Result) -> str:
    from langdims_jax.data.languages import language_name

    lines = []
    for code, found in result["languages"].items():
        unit = "neurons" if get_method(found["method"]).on_neurons else "dimensions"
        layers = ", ".join(map(str, found["layers"]))
        place = f" at layer{'s' * (',' in layers)} {layers}" * (0 < len(found["layers"]) <= 8)
        line = f"{code}: {found['method']}, {found['k']} {unit}{place}, alpha {found['alpha']:g}"
        if tuned := found["tuning"]:
            line += f"; {tuned['usable']:.0f}% of {tuned['sentences']} held-out outputs usable"
            line += f", quality {tuned['quality']:.1f}"
            line += "" if tuned["works"] else ". NO SETTING WORKS"
            if rivals := [
                x for x in tuned["trials"] if x.get("method", found["method"]) != found["method"]
            ]:
                best = max(rivals, key=lambda trial: (trial["sentences"], trial["quality"]))
                line += f" ({best['method']}: {best['quality']:.1f} on {best['sentences']})"
        lines.append(line)
        if told := (tuned or {}).get("instruction"):
            verdict = "does better" if told["lead"] < 0 else "does no better"
            doubt = ", though the gap may be chance" * (abs(told["lead"]) < 2 * told["error"])
            lines.append(
                f"  Naming the language in the prompt {verdict} for this model: quality "
                f"{told['quality']:.1f}{doubt}."
            )
        for side, lang in (("target", code), ("source", result["source_lang"])):
            names = ("unsteered_perplexity", "perplexity", "kl")
            if None not in (cost := [(found["cost"] or {}).get(f"{side}_{x}") for x in names]):
                text = "  On {} text, perplexity goes from {:,.1f} to {:,.1f}; KL is {:.2f}."
                lines.append(text.format(language_name(lang), *cost))
    return "\n".join([*lines, f"The control is in {result['out']}."])
