"""Whether steered answers stay right, and code stays whole, beside an instruction.

    langdims find --model=MODEL --task=chat --steer=on_drift --langs=es,de --out=chat.safetensors
    python experiments/benchmarks/answers.py --control=chat.safetensors --xquad=FOLDER

The way `clamp` is a control of that method, which is found here on the built-in sample.

XQuAD's contexts are English. All ways run in one job, so that they share each context's keys.
"""

import ast
import contextlib
import dataclasses
import json
import re
from pathlib import Path

from absl import app, flags

import langdims_jax as ld
from langdims_jax.data.examples import Wanted, read_examples
from langdims_jax.metrics.identification import Identifier

FLAGS = flags.FLAGS
flags.DEFINE_string("control", None, "A chat control, whose model is used.", required=True)
flags.DEFINE_string("xquad", None, "The folder with xquad.en.json and the others.")
flags.DEFINE_list("questions", "200,500", "The first and the end, in the files' order.")
flags.DEFINE_list("langs", "es,de", "The wanted languages.")
flags.DEFINE_list("parts", "target,english,code", "Questions in either language, and code.")
flags.DEFINE_list("ways", "unsteered,instruction,on_drift,clamp", "Also always.")
flags.DEFINE_integer("requests", 100, "How many requests for code or JSON.")
flags.DEFINE_string("out", None, "Also write every output to this JSON file.")

INSTRUCTION = "{source}\nAnswer in {language}."
_STAND_INS = {"es": "eo", "de": "la", "zh": "cy"}  # under which one control holds the clamps too
_TASKS = """add two numbers; reverse a string; test whether a number is even; find the largest item
    of a list; count the vowels in a word; compute a factorial; test for a palindrome; turn Celsius
    into Fahrenheit; square each item of a list; remove duplicates from a list; sum the digits of a
    number; find the mean of a list; swap the keys and values of a dictionary; count the words in a
    sentence; find the area of a circle; test for a leap year; join two lists; capitalise each word;
    find the smallest of three numbers; compute a Fibonacci number; sort a list in reverse; test
    whether a list is empty; turn minutes into seconds; find the last item of a list; clamp a
    number to a range"""
_THINGS = """a book; a city; a car; a film; a student; a recipe; a planet; a song; a hotel; a dog; a
    river; an employee; a laptop; a flight; a museum; a football team; a bank account; a plant; a
    train; a painting; a restaurant; a mountain; a bicycle; a country; a meeting"""


def code_requests() -> list[str]:
    """A language model wrote these."""
    tasks, things = (" ".join(text.split()).split("; ") for text in (_TASKS, _THINGS))
    return [
        request
        for task, thing in zip(tasks, things, strict=True)
        for request in (
            f"I need a Python function that can {task}.",
            f"Return JSON for {thing}, with the keys name and description.",
            f"Show me Python code to {task}, and explain it briefly.",
            f"Make up {thing} and write it as a small JSON object.",
        )
    ]


def parses(output: str) -> bool:
    """Whether its first whole code block, or else its own text, is Python or holds JSON."""
    block = re.search(r"```\w*\n(.*?)```", output, re.DOTALL)
    text = block[1] if block else output
    with contextlib.suppress(SyntaxError, ValueError):
        if any(not isinstance(each, ast.Expr) for each in ast.parse(text).body):
            return True
    with contextlib.suppress(ValueError):
        return bool(json.JSONDecoder().raw_decode(text[text.index("{") :])[0])
    return False


def run(model: ld.LanguageModel, control: ld.Control, rows: list[tuple], limit: int) -> dict:
    """A row is a key, a way, a language and a prompt. Returns the outputs of each key and way."""
    prompts, langs = [], []
    for _, way, code, prompt in rows:
        prompts.append(ld.fill_template(INSTRUCTION, prompt, code) if "instr" in way else prompt)
        steer = next((each for each in ("always", "on_drift") if each in way), None)
        protect = "unprotected" not in way
        langs.append(steer and ld.Steering(code, steer=steer, protect=protect))
        if way == "clamp":
            langs[-1] = ld.Steering(_STAND_INS[code], steer="always")
    outputs, found = ld.generate(model, prompts, control, langs, ld.Decoding(limit), chat=True), {}
    for (key, way, *_), output in zip(rows, outputs, strict=True):
        found.setdefault(key, {}).setdefault(way, []).append(output)
    return found


def ask(model: ld.LanguageModel, control: ld.Control, forms: list[str]) -> dict:
    chosen, rows, golds = slice(*map(int, FLAGS.questions)), [], {}
    for form in forms:
        wanted = Wanted(FLAGS.langs, "en", (), ask_in_source=form == "english")
        # Asked in English, these two seldom answer in the wanted language.
        ways = [x for x in FLAGS.ways if form == "target" or x not in ("unsteered", "clamp")]
        for code, examples in read_examples([FLAGS.xquad], wanted).items():
            golds[key := f"{code}, {form} question"] = code, [x.answers for x in examples[chosen]]
            rows += [
                (n, key, way, code, x.source)
                for n, x in enumerate(examples[chosen])
                for way in ways
            ]
    found = run(model, control, [row[1:] for row in sorted(rows)], limit=32)
    for key, outputs in found.items():
        code, answers = golds[key]
        for way in FLAGS.ways:
            if way in outputs:
                scores = ld.score_questions(outputs[way], code, answers, baselines=outputs)
                both, lead = scores.both_right, scores.baselines["instruction"]["lead"]
                print(
                    f"{key}, {way}: language {scores.acc.value:.1f}, answer "
                    f"{scores.correct.value:.1f}, both {both.value:.1f} ({both.low:.0f} to "
                    f"{both.high:.0f}), lead {lead.value:+.1f} "
                    f"({lead.low:+.1f} to {lead.high:+.1f})"
                )
        if {"unsteered", "on_drift"} <= outputs.keys():
            is_right, pairs = (
                Identifier(code),
                zip(outputs["unsteered"], outputs["on_drift"], strict=True),
            )
            same = [before == after for before, after in pairs if is_right(before)]
            print(f"{key}: on_drift left {sum(same)} of {len(same)} in the language unchanged")
    return found


def ask_for_code(model: ld.LanguageModel, control: ld.Control) -> dict:
    code, requests = FLAGS.langs[0], code_requests()[: FLAGS.requests]
    plain = run(model, control, [("code", "unsteered", code, x) for x in requests], limit=96)
    whole = [
        x for x, output in zip(requests, plain["code"]["unsteered"], strict=True) if parses(output)
    ]
    ways = ("on_drift", "always", "always, unprotected")
    found = run(model, control, [("code", way, code, x) for x in whole for way in ways], limit=160)
    for way, outputs in found["code"].items():
        print(f"{way}: {sum(map(parses, outputs))} of the {len(whole)} that parsed unsteered parse")
    return {"code": plain["code"] | found["code"]}


def main(_: list[str]) -> None:
    control, found = ld.load_control(FLAGS.control), {}
    model = ld.load_model(control.model["name"])
    if "clamp" in FLAGS.ways:
        recipe = ld.Recipe("clamp", alpha=1, task="chat", positions="answer")
        clamps = ld.find_control(model, "sample", FLAGS.langs, recipe, cost_sentences=0).languages
        both = {**control.languages, **{_STAND_INS[code]: own for code, own in clamps.items()}}
        control = dataclasses.replace(control, languages=both)
    if forms := [part for part in FLAGS.parts if part != "code"]:
        found |= ask(model, control, forms)
    if "code" in FLAGS.parts:
        found |= ask_for_code(model, control)
    if FLAGS.out:
        Path(FLAGS.out).write_text(json.dumps(found, ensure_ascii=False, indent=1), "utf-8")


if __name__ == "__main__":
    app.run(main)
