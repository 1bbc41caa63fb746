"""Runs find, generate and score with their defaults on FLORES-200, and prints a table row each.

The control is found and tuned on dev. It is scored on a seeded sample of devtest, decoded as the
authors decode. The same command resumes.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

from absl import app, flags

import langdims_jax as ld

FLAGS = flags.FLAGS
flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-360M-Instruct", "A Hub id or a folder.")
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_list("langs", "fr,de,es", "The languages to steer into.")
flags.DEFINE_list("templates", "plain,paper", "The prompts to tune and test on.")
flags.DEFINE_string("setting", "parallel", "parallel or monolingual.")
flags.DEFINE_bool("steer", True, "With --nosteer, the baseline without a control.")
flags.DEFINE_integer("sentences", 100, "How many devtest sentences.")
flags.DEFINE_string("out", None, "The folder for controls and generations.", required=True)

AUTHORS_DECODING = {"max_new_tokens": 128, "stop": "\\n", "repetition_penalty": 1.1}
COLUMNS = ("acc", "bleu", "acc_x_bleu", "chrf", "empty", "looping", "copied", "too_short")


def langdims(command: str, **options: object) -> dict:
    arguments = [f"--{name}={value}" for name, value in options.items()]
    call = [sys.executable, "-m", "langdims_jax", command, *arguments, "--json"]
    return json.loads(subprocess.check_output(call))


def evaluate(folder: Path, lang: str, template: str) -> list[str]:
    pairs = ld.read_corpus(FLAGS.corpus, ["en", lang], split="devtest").pairs("en", lang)
    rows = [
        json.dumps({"source": source, "reference": reference, "lang": lang})
        for source, reference in random.Random(0).sample(pairs, FLAGS.sentences)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    prompts, generations = folder / "prompts.jsonl", folder / "generations.jsonl"
    prompts.write_text("\n".join(rows))

    task, steering, chosen = {"model": FLAGS.model, "template": template}, {}, "unsteered"
    if FLAGS.steer:
        steering = {"control": folder / "control.safetensors"}
        search = {
            "corpus": FLAGS.corpus,
            "langs": lang,
            "setting": FLAGS.setting,
            "method": "paper",
        }
        (found,) = langdims("find", **task, **search, out=steering["control"])["languages"].values()
        chosen = f"{found['layer']}, {found['alpha']}" + (
            "" if found["works"] else " (not working)"
        )
    langdims("generate", **task, **steering, **AUTHORS_DECODING, prompts=prompts, out=generations)
    scores = langdims("score", generations=generations)
    return [lang, template, chosen, *(f"{scores[name]:.1f}" for name in COLUMNS)]


def main(_: list[str]) -> None:
    print("lang", "template", "layer, alpha", *COLUMNS, sep=" | ")
    for template in FLAGS.templates:
        for lang in FLAGS.langs:
            name = f"{lang}-{template}-{FLAGS.setting if FLAGS.steer else 'unsteered'}"
            print(*evaluate(Path(FLAGS.out, name), lang, template), sep=" | ", flush=True)


if __name__ == "__main__":
    app.run(main)
