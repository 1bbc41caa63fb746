"""`langdims finetune`."""

from absl import flags

from langdims_jax.cli import options
from langdims_jax.errors import require_range
from langdims_jax.finetune.training import CHECKPOINT_SECONDS, MODEL, Materials, Training

_TEXT, _INTEGER = flags.DEFINE_string, flags.DEFINE_integer
_REAL, _SWITCH = flags.DEFINE_float, flags.DEFINE_bool
_MATERIALS = {
    "corpus": (_TEXT, "A table with a column for each language, or a folder of aligned files."),
    "source": (_TEXT, "The language, column or file to translate from."),
    "target": (_TEXT, "And the one to translate into. Any name will do."),
    "split": (_TEXT, "Which files to read, where there are several. Default: train."),
    "pairs": (_INTEGER, "Use only this many pairs, drawn at random."),
    "remove_source_spaces": (_SWITCH, "Remove the spaces of the source, as for Japanese."),
    "drop_containing": (_TEXT, "Drop the pairs that contain this text, such as /."),
    "warmup_corpus": (_TEXT, "A corpus for a first stage of one epoch, or alt to download ALT."),
    "warmup_langs": (flags.DEFINE_list, "Its two languages. Default: the source and English."),
    "warmup_pairs": (_INTEGER, "Use only this many of its pairs."),
    "lexicon": (_TEXT, "A table of words, with a column for each language."),
    "lexicon_source": (_TEXT, "Its column of source words. Default: --source."),
    "lexicon_target": (_TEXT, "Its column of target words. Default: --target."),
    "lexicon_filter": (_TEXT, "COLUMN=VALUE: use only these rows, such as pos=noun."),
    "lexicon_tokens": (_INTEGER, "How many of its commonest words become tokens."),
    "substitute": (_SWITCH, "Follow each source with a copy in which its terms are translated."),
    "monolingual": (_TEXT, "A file of target sentences to back-translate."),
    "trim": (_SWITCH, "Drop the tokens that no training text uses: faster and smaller."),
    "held_out": (_INTEGER, "Validate and test on at most this many pairs each."),
}
_TRAINING = {
    "learning_rate": (_REAL, "The peak learning rate."),
    "batch_size": (_INTEGER, "Pairs a step, over all devices."),
    "accumulate": (_INTEGER, "Read each batch in this many parts, to save memory."),
    "max_epochs": (_INTEGER, "The learning rate falls to zero over this many epochs."),
    "warmup_share": (_REAL, "The share of steps over which the learning rate rises."),
    "patience": (_INTEGER, "Stop after this many epochs without a better validation loss."),
    "keep_last": (_SWITCH, "Keep the last epoch, as the paper does, and not the best."),
    "dropout": (_REAL, "Default: the model's own rate."),
    "weight_decay": (_REAL, "AdamW's decay of the weight matrices."),
    "max_grad_norm": (_REAL, "Gradients are clipped to this norm."),
    "max_length": (_INTEGER, "Truncate each side at this many tokens."),
    "seed": (_INTEGER, "Seeds the split, the order and dropout."),
}


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values, MODEL)
    define = options.definer(values)
    define(_TEXT, "out", None, "A folder for model/, metrics.json and report.html.")
    for defaults, table in ((Materials, _MATERIALS), (Training, _TRAINING)):
        for name, (kind, text) in table.items():
            define(kind, name, getattr(defaults, name, None), text)
    define(_TEXT, "warmup_out", None, "Keep the first stage here, so that runs can share it.")
    define(flags.DEFINE_list, "compare", None, "Finished runs to show beside this one.")
    define(_REAL, "checkpoint_seconds", CHECKPOINT_SECONDS, "The longest time between checkpoints.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "corpus", "source", "target", "out")
    require_range("checkpoint_seconds", values.checkpoint_seconds, 0)
    materials = Materials(**options.fields_of(Materials, values))
    training, out = Training(**options.fields_of(Training, values)), options.as_path(values.out)

    from absl import logging

    from langdims_jax.finetune.run import finetune_model
    from langdims_jax.report.finetune import read_metrics, write_finetune_report
    from langdims_jax.runtime.translate.model import TranslationModel

    logging.set_verbosity(logging.FATAL)  # each of Orbax's threads would log a fault that it raises
    for other in values.compare or ():
        read_metrics(other)
    results = finetune_model(
        TranslationModel(values.model, values.dtype, values.revision),
        materials,
        out,
        training,
        warmup_out=values.warmup_out,
        mesh=values.mesh,
        checkpoint_seconds=values.checkpoint_seconds,
        about={"flags": options.given_flags(values)},
    )
    report = write_finetune_report(out, values.compare or ())
    shown = {key: results[key] for key in ("data", "n", "scores", "chrf_lead")}
    return {"model": str(out / "model"), "report": str(report), **shown}


def render(result: options.Result) -> str:
    scores = result["scores"]
    rows = [[name, *(f"{x['value']:.1f}" for x in row.values())] for name, row in scores.items()]
    summary = (
        f"On {result['n']} test pairs. See {result['report']}; the model is {result['model']}."
    )
    return "\n".join([*options.aligned([["", *scores["model"]], *rows]), summary])
