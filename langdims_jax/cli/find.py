"""`langdims find`."""

from absl import flags

from langdims_jax.cli import options
from langdims_jax.steering.recipe import METHODS, POSITIONS, SETTINGS, Recipe


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values)
    define, text, integer = options.definer(values), flags.DEFINE_string, flags.DEFINE_integer
    define(
        text, "corpus", None, "A folder of files named by language, a table, sample or flores200."
    )
    define(text, "split", None, "Which of a language's files to read. Default: train, then dev.")
    define(flags.DEFINE_list, "langs", None, "The languages to steer into, such as fr,de.")
    define(text, "out", None, "The control file to write (safetensors).")
    define(flags.DEFINE_enum, "method", Recipe.method, METHODS, "How the control is found.")
    define(flags.DEFINE_enum, "setting", None, SETTINGS, "Default: parallel if there is English.")
    define(integer, "k", None, "How many dimensions. Default: a tenth of the width.")
    define(integer, "layer", None, "Edit after this block, counted from 1. Default: tuned.")
    define(flags.DEFINE_float, "alpha", None, "The factor on the values. Default: tuned.")
    define(integer, "anchor", None, "The monolingual setting's layer. Default: 5/8 of the depth.")
    define(flags.DEFINE_enum, "positions", Recipe.positions, POSITIONS, "Which tokens are edited.")
    define(integer, "sentences", Recipe.sentences, "Sentences that the means are taken over.")
    define(integer, "tuning_sentences", Recipe.tuning_sentences, "Sentences held out for tuning.")
    define(
        text, "template", Recipe.template, "The prompt to tune on: a name, or text with {source}."
    )
    define(
        text,
        "named_template",
        Recipe.named_template,
        "A prompt that names the {language}; its outputs are a monolingual corpus's references.",
    )
    define(flags.DEFINE_bool, "chat", False, "Tune on prompts in the model's chat template.")
    define(integer, "seed", Recipe.seed, "Picks the sentences.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "corpus", "langs", "out")
    given = options.fields_of(Recipe, values)
    given.update({name: options.with_newlines(given[name]) for name in given if "template" in name})
    recipe, out = Recipe(**given), options.as_path(values.out)

    from langdims_jax.data.corpus import read_corpus

    langs = [lang for lang in values.langs if lang]
    corpus = read_corpus(values.corpus, langs, optional=["en"], split=values.split)

    from langdims_jax.steering.find import Search

    control = Search(options.open_model(values), corpus, langs, recipe).run_to_file(out)
    languages = {
        code: {
            "layer": language.layer,
            "alpha": language.alpha,
            "k": len(language.indices),
            "barred": language.barred,
            "works": language.works,
            "tuning": language.tuning,
        }
        for code, language in control.languages.items()
    }
    return {
        "out": str(out),
        "setting": control.record["settings"]["setting"],
        "languages": languages,
    }


def render(result: options.Result) -> str:
    lines = []
    for code, found in result["languages"].items():
        line = f"{code}: {found['k']} dimensions, layer {found['layer']}, alpha {found['alpha']:g}"
        if tuned := found["tuning"]:
            line += f"; {tuned['usable']:.0f}% of {tuned['sentences']} held-out outputs usable"
            line += f", quality {tuned['quality']:.1f}"
            line += "" if tuned["works"] else ". NO SETTING WORKS"
        lines.append(line)
    return "\n".join([*lines, f"The control is in {result['out']}."])
