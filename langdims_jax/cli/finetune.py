"""`langdims finetune`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags
from langdims_jax.errors import require_range
from langdims_jax.finetune.training import CHECKPOINT_SECONDS, MODEL, Materials, Training

_MATERIALS = {
    "corpus": (str, "A table with a column for each language, or a folder of aligned files."),
    "source": (str, "The language, column or file to translate from."),
    "target": (str, "The language, column or file to translate into. It needs no language code."),
    "split": (str, "Which files to read, where there are several. Default: train."),
    "pairs": (int, "Use only this many pairs, drawn at random."),
    "test_corpus": (str, "Pairs to test on. Default: a tenth of the corpus."),
    "remove_source_spaces": (bool, "Remove the spaces of the source, as for Japanese."),
    "drop_containing": (str, "Drop the pairs that contain this text, such as /."),
    "warmup_corpus": (str, "A corpus for a first stage of one epoch, or alt to download ALT."),
    "warmup_langs": (list, "The warm-up's two languages. Default: the source and English."),
    "warmup_pairs": (int, "Use only this many of the warm-up's pairs."),
    "lexicon": (str, "A dictionary: a table of words, with a column for each language."),
    "lexicon_source": (str, "The dictionary's column of source words. Default: --source."),
    "lexicon_target": (str, "The dictionary's column of target words. Default: --target."),
    "lexicon_filter": (
        str,
        "Use only the dictionary's rows with this COLUMN=VALUE, such as pos=noun.",
    ),
    "lexicon_tokens": (int, "This many of the dictionary's commonest words become tokens."),
    "draft": (bool, "Have the network correct a draft. Default: on with --lexicon."),
    "substitute": (bool, "Follow each source with a copy in which its terms are translated."),
    "monolingual": (str, "A file of target sentences to back-translate."),
    "trim": (bool, "Drop the tokens that no training text uses: faster and smaller."),
    "held_out": (int, "Validate and test on at most this many pairs each."),
}
_TRAINING = {
    "learning_rate": (float, "The peak learning rate."),
    "batch_size": (int, "Each step trains on this many pairs, over all devices."),
    "accumulate": (int, "Read each batch in this many parts, to save memory."),
    "max_epochs": (int, "The most epochs. Default: 30, or 3 to 10 with a draft."),
    "warmup_share": (float, "The share of steps over which the learning rate rises."),
    "patience": (int, "Stop after this many epochs without a better validation loss."),
    "keep_last": (bool, "Keep the last epoch, as the paper does, and not the best."),
    "dropout": (float, "The dropout rate. Default: the model's own."),
    "weight_decay": (float, "AdamW's decay of the weight matrices."),
    "max_grad_norm": (float, "Gradients are clipped to this norm."),
    "max_length": (int, "Truncate each side at this many tokens."),
    "seed": (int, "Seeds the split, the order and dropout."),
}


def _with_defaults(owner: type, table: Flags) -> Flags:
    return {
        name: (kind if (default := getattr(owner, name, None)) is None else kind(default), text)
        for name, (kind, text) in table.items()
    }


FLAGS: Flags = {
    **options.model_flags(MODEL),
    "out": (str, "A folder for model/, metrics.json and report.html."),
    **_with_defaults(Materials, _MATERIALS),
    **_with_defaults(Training, _TRAINING),
    "warmup_out": (str, "Keep the first stage here, so that runs can share it."),
    "compare": (list, "Finished runs to show beside this one."),
    "checkpoint_seconds": (CHECKPOINT_SECONDS, "The longest time between checkpoints."),
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "corpus", "source", "target", "out")
    require_range("checkpoint_seconds", values.checkpoint_seconds, 0)
    materials = Materials(**options.fields_of(Materials, values))
    training, out = Training(**options.fields_of(Training, values)), options.as_path(values.out)

    from absl import logging

    from langdims_jax.report.finetune import read_metrics, verdict

    logging.set_verbosity(logging.FATAL)  # each of Orbax's threads would log a fault that it raises
    for other in values.compare or ():
        read_metrics(other)
    results = ld.finetune_model(
        ld.TranslationModel(values.model, values.dtype, values.revision),
        materials,
        out,
        training,
        warmup_out=values.warmup_out,
        mesh=values.mesh,
        checkpoint_seconds=values.checkpoint_seconds,
        about={"flags": options.given_flags(values)},
    )
    report = ld.write_finetune_report(out, values.compare or ())
    shown = {key: results[key] for key in ("data", "n", "scores", "chrf_lead", "system")}
    shown["verdict"] = verdict(results)
    return {"model": str(out / "model"), "report": str(report), **shown}


def render(result: options.Result) -> str:
    scores = result["scores"]
    rows = [[name, *(f"{x['value']:.1f}" for x in row.values())] for name, row in scores.items()]
    summary = (
        f"On {result['n']} test pairs. See {result['report']}; the model is {result['model']}."
    )
    return "\n".join(
        [*options.aligned([["", *scores["model"]], *rows]), *result["verdict"], summary]
    )
