"""What `--help` shows for each command, and the guess at a mistyped name."""

import difflib
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from absl import flags


class Command(NamedTuple):
    summary: str
    example: str  # its flags, which are also the ones that are listed first
    usual: str = ""  # more flags that most people need
    operands: tuple[str, ...] = ()


_SMOL = "--model=HuggingFaceTB/SmolLM2-360M-Instruct"
_MBERT = "--model=google-bert/bert-base-multilingual-cased --corpus=sample"
COMMANDS = {
    "demo": Command(
        "Steer a small model into other languages, and show it before and after.",
        "--langs=fr,es",
        "model compare",
    ),
    "find": Command(
        "Find how to steer a model into some languages, and save that as a control.",
        f"{_SMOL} --corpus=sample --langs=fr --out=control.safetensors",
        "task method",
    ),
    "generate": Command(
        "Generate text from prompts, steered by a control or not.",
        f"{_SMOL} --control=control.safetensors --template=plain --prompt=Welcome.",
        "prompts lang out max_new_tokens",
    ),
    "score": Command(
        "Score generations: how many are in the language, BLEU, chrF and the shares of failures.",
        "--generations=french.jsonl --lang=fr",
        "references task",
    ),
    "sweep": Command(
        "Run steering methods over a grid of settings, and write a report.",
        f"{_SMOL} --corpus=sample --test=sample --test_sentences=10 --langs=fr --template=plain "
        "--methods=paper,diffmean --out=sweep",
    ),
    "lens": Command(
        "Show each layer's top token at each position of a prompt.",
        f"{_SMOL} --prompt=Bonjour --out=lens",
        "control lang",
    ),
    "export": Command(
        "Write a control as PyTorch hooks, a vector for llama.cpp, or a LoRA adapter.",
        "--control=control.safetensors --format=pytorch --out=french.py",
        "lang model",
    ),
    "embed": Command(
        "Save each layer's mean vector of every sentence of a corpus.",
        f"{_MBERT} --langs=en,fr --out=vectors",
    ),
    "svcca": Command(
        "Compare two matrices whose rows are the same samples: SVCCA, PWCCA and CKA.",
        "--layer=8 --variance=0.8",
        operands=("A.npy", "B.npy"),
    ),
    "typology": Command(
        "Test whether a model's sentence vectors reflect the features of WALS or Grambank.",
        f"{_MBERT} --wals=sample --variance=0.8 --out=typology",
        "langs features",
    ),
    "finetune": Command(
        "Train a translator from a few hundred sentence pairs or more, and a dictionary.",
        "--corpus=pairs.xlsx --source=ja --target=ryu --lexicon=words.xlsx --out=run",
        "model",
    ),
    "translate": Command(
        "Translate with a fine-tuned model.",
        "--model=run/model --prompts=sentences.txt --out=to-check.xlsx",
        "prompt",
    ),
}
_GROUPS = {
    "Data": "corpus split source_lang pairs test_corpus held_out remove_source_spaces "
    "drop_containing monolingual test test_sentences validation ask_in_source answers embeddings "
    "source_field reference_field output_field match group strict rows_are_samples",
    "Prompts": "template named_template chat system think prefix",
    "Steering": "layer alpha positions steer protect allow_other_weights vector vector_layers "
    "vector_alpha setting settings k ks anchor anchors alphas",
    "Measuring": "sentences layers seeds site final_site barred pool_first_token edit_first_token "
    "neuron_sentences neuron_ks neuron_alphas contrast_langs final_norm skip_first_token",
    "Tuning": "tuning_sentences select adaptive budget generate",
    "Decoding": "max_new_tokens stop repetition_penalty temperature top_k top_p num_beams "
    "length_penalty",
    "Scoring": "cost_sentences lid_model relevance judge compare other_model",
    "Shuffles": "draws within within_families",
    "Dictionary": "lexicon_source lexicon_target lexicon_filter lexicon_tokens draft substitute",
    "Warm-up": "warmup_corpus warmup_langs warmup_pairs warmup_out",
    "Training": "learning_rate accumulate max_epochs warmup_share patience keep_last dropout "
    "weight_decay max_grad_norm max_length trim checkpoint_seconds",
    "Devices": "dtype batch_size mesh dry_run device_gb distributed coordinator processes process "
    "profile",
    "Output": "log_probs stream last tsne_features tsne_layers json",
}
_FIRST, _REST = "Most used", "Other"
_WIDTH, _NAMES = 100, 26


def example(name: str) -> str:
    words = ["langdims", name, *COMMANDS[name].operands, COMMANDS[name].example]
    lines = textwrap.wrap(" ".join(words), _WIDTH - 8, break_on_hyphens=False)
    return " \\\n    ".join(lines)


def grouped(name: str, values: flags.FlagValues) -> dict[str, dict[str, str]]:
    """Each flag's description, under the heading of its group."""
    shown = [word[2:].partition("=")[0] for word in COMMANDS[name].example.split()]
    lists = {_FIRST: [*shown, *COMMANDS[name].usual.split()]}
    lists |= {heading: names.split() for heading, names in _GROUPS.items()} | {_REST: [*values]}
    left = {key: _described(values[key]) for key in values}
    groups = {x: {key: left.pop(key) for key in keys if key in left} for x, keys in lists.items()}
    groups[_REST]["flagfile"] = "Read more flags from this file, one on each line."
    return {heading: members for heading, members in groups.items() if members}


def command_help(name: str, values: flags.FlagValues) -> str:
    lines = [COMMANDS[name].summary, "", "Example:", textwrap.indent(example(name), "  ")]
    for heading, members in grouped(name, values).items():
        lines += ["", f"{heading}:"]
        for key, text in members.items():
            label = f"  --{key}".ljust(_NAMES)
            lines += textwrap.wrap(
                text, _WIDTH, initial_indent=label, subsequent_indent=" " * _NAMES
            )
    return "\n".join([*lines, "", "Write --flag=value. A switch is --flag, or --noflag for off."])


def overview() -> str:
    commands = "\n".join(f"  {name:<11}{each.summary}" for name, each in COMMANDS.items())
    return f"usage: langdims COMMAND --flag=value\n\n{commands}\n\nSee langdims COMMAND --help."


def suggestion(typed: str, names: Iterable[str], mark: str = "") -> str:
    """A question that names the likeliest of `names`, or nothing if none is close."""
    typed, names = typed.casefold().replace("-", "_"), list(names)
    close = difflib.get_close_matches(typed, names, 1) or [x for x in names if typed.startswith(x)]
    return f" Did you mean {mark}{close[0]}?" if close else ""


def _described(flag: flags.Flag) -> str:
    text = flag.help.partition(";\n")[0]  # absl adds a line to repeatable flags
    if choices := getattr(flag.parser, "enum_values", None):
        text = f"{text.partition('>: ')[2]} One of: {', '.join(choices)}."
    if flag.default is None or flag.default is False:
        return text
    default = ",".join(flag.default) if isinstance(flag.default, list) else flag.default
    return f"{text} Default: {'on' if default is True else default}."
