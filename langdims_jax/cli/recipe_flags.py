"""The flags of a `Recipe` that `find` and `sweep` share."""

from typing import Any

from absl import flags

from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Choice, Flags
from langdims_jax.steering.recipe import POSITIONS, SITES, STEER, Recipe


def flags_with(template: str) -> Flags:
    return {
        "corpus": (
            str,
            "The sentences: a folder of files named by language, a table, sample or flores200.",
        ),
        "split": (str, "Which of a language's files to read. Default: train, then dev."),
        "langs": (list, "The languages to steer into, such as fr,de."),
        "source_lang": (Recipe.source_lang, "The language of the prompts' sentences."),
        "template": (template, "The prompt: paper, plain, named, or text with {source}."),
        "named_template": (
            Recipe.named_template,
            "A prompt that names the {language}. It is the baseline `named`, and what "
            "`distilled` imitates.",
        ),
        "chat": (False, "Put prompts into the model's chat template."),
        "tuning_sentences": (
            Recipe.tuning_sentences,
            "Choose settings on this many held-out sentences.",
        ),
        "positions": (Choice(POSITIONS, Recipe.positions), "Which tokens are edited."),
        "steer": (
            Choice(STEER, Recipe.steer),
            "With on_drift, the control acts only once an output leaves the language.",
        ),
        "site": (Choice(SITES, Recipe.site), "Where in its layer the paper's method edits."),
        "final_site": (
            Choice(SITES),
            "Where the last layer is read: by default before its MLP, if the model has that point.",
        ),
        "barred": (
            str,
            "Never choose these dimensions, such as 1415,2533 or none. Default: those with "
            "massive activations.",
        ),
        "pool_first_token": (
            bool,
            "Include the first token in the means. Default: on for the neuron methods.",
        ),
        "edit_first_token": (bool, "Edit the first token too. Default: on for the neuron methods."),
        "neuron_sentences": (
            Recipe.neuron_sentences,
            "The neuron methods read this many sentences of each language.",
        ),
        "contrast_langs": (
            list,
            "The neuron methods contrast the target with these. Default: the corpus's en, "
            "de, fr, es, zh and ja.",
        ),
    }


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
