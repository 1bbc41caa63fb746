"""`langdims find`."""

from absl import flags

from langdims_jax.cli import options, recipe_flags
from langdims_jax.steering.recipe import METHODS, SETTINGS, Recipe


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values)
    recipe_flags.define_flags(values, Recipe.template)
    define, text, integer = options.definer(values), flags.DEFINE_string, flags.DEFINE_integer
    define(text, "out", None, "The control file to write (safetensors).")
    define(flags.DEFINE_enum, "method", Recipe.method, list(METHODS), "How the control is found.")
    define(flags.DEFINE_enum, "setting", None, SETTINGS, "Default: parallel if there is English.")
    define(integer, "k", None, "How many dimensions (default: a tenth of the width) or neurons.")
    define(integer, "layer", None, "Edit after this block, counted from 1. Default: tuned.")
    define(flags.DEFINE_float, "alpha", None, "The factor on the values. Default: tuned.")
    define(integer, "anchor", None, "The monolingual setting's layer. Default: 5/8 of the depth.")
    define(integer, "sentences", Recipe.sentences, "Sentences that the means are taken over.")
    define(integer, "seed", Recipe.seed, "Picks the sentences.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "corpus", "langs", "out")
    recipe, out = recipe_flags.recipe_from(values), options.as_path(values.out)

    from langdims_jax.steering.find import Search
    from langdims_jax.steering.sentences import language_codes, open_corpus

    langs = language_codes(values.langs)
    corpus = open_corpus(values.corpus, langs, recipe, [recipe.method], values.split)
    control = Search(options.open_model(values), corpus, langs, recipe).run_to_file(out)
    languages = {
        code: {
            "layer": language.layer,
            "alpha": language.alpha,
            "k": language.size,
            "barred": language.barred,
            "works": language.works,
            "tuning": language.tuning,
        }
        for code, language in control.languages.items()
    }
    return {
        "out": str(out),
        "method": recipe.method,
        "setting": control.record["settings"]["setting"],
        "languages": languages,
    }


def render(result: options.Result) -> str:
    lines, unit = [], "neurons" if METHODS[result["method"]].on_neurons else "dimensions"
    for code, found in result["languages"].items():
        layer = "" if found["layer"] is None else f", layer {found['layer']}"
        line = f"{code}: {found['k']} {unit}{layer}, alpha {found['alpha']:g}"
        if tuned := found["tuning"]:
            line += f"; {tuned['usable']:.0f}% of {tuned['sentences']} held-out outputs usable"
            line += f", quality {tuned['quality']:.1f}"
            line += "" if tuned["works"] else ". NO SETTING WORKS"
        lines.append(line)
    return "\n".join([*lines, f"The control is in {result['out']}."])
