"""The flags of a `Recipe` that `find` and `sweep` share."""

from typing import Any

from absl import flags

from langdims_jax.cli import options
from langdims_jax.steering.recipe import POSITIONS, SITES, Recipe


def define_flags(values: flags.FlagValues, template: str) -> None:
    define, text, integer = options.definer(values), flags.DEFINE_string, flags.DEFINE_integer
    boolean, choice = flags.DEFINE_bool, flags.DEFINE_enum
    define(
        text, "corpus", None, "A folder of files named by language, a table, sample or flores200."
    )
    define(text, "split", None, "Which of a language's files to read. Default: train, then dev.")
    define(flags.DEFINE_list, "langs", None, "The languages to steer into, such as fr,de.")
    define(text, "source_lang", Recipe.source_lang, "The language of the prompts' sentences.")
    define(text, "template", template, "The prompt: paper, plain, or text with {source}.")
    define(
        text,
        "named_template",
        Recipe.named_template,
        "A prompt that names the {language}: for `named`, and for monolingual references.",
    )
    define(boolean, "chat", False, "Put prompts into the model's chat template.")
    define(integer, "tuning_sentences", Recipe.tuning_sentences, "Sentences to choose settings on.")
    define(choice, "positions", Recipe.positions, POSITIONS, "Which tokens are edited.")
    define(choice, "site", Recipe.site, SITES, "Where in its layer the paper's method edits.")
    define(
        choice, "final_site", None, SITES, "Where the last layer is read. Default: pre_mlp, if any."
    )
    define(text, "barred", None, "Dimensions never chosen, or none. Default: the massive ones.")
    define(boolean, "pool_first_token", None, "Include it in means. Default: for neuron methods.")
    define(boolean, "edit_first_token", None, "Edit it too. Default: for neuron methods.")
    define(integer, "neuron_sentences", Recipe.neuron_sentences, "A language, for neuron methods.")
    define(
        flags.DEFINE_list,
        "contrast_langs",
        None,
        "What neurons must tell the target from. Default: the corpus's en, de, fr, es, zh and ja.",
    )


def recipe_from(values: flags.FlagValues, without: tuple[str, ...] = ()) -> Recipe:
    given: dict[str, Any] = options.fields_of(Recipe, values, without)
    given.update({name: options.with_newlines(given[name]) for name in given if "template" in name})
    if values.barred is not None:
        given["barred"] = (
            []
            if values.barred.casefold() == "none"
            else options.numbers("barred", values.barred, int)
        )
    return Recipe(**given)
