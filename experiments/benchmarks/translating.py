"""A control's translations of FLORES, beside naming the language and beside its LoRA adapter.

langdims find --model=MODEL --corpus=flores200 --langs=fr,es,de --out=control.safetensors
python experiments/benchmarks/translating.py --control=control.safetensors
"""

import dataclasses
import tempfile

import numpy as np
from absl import app, flags

import langdims_jax as ld
from langdims_jax.metrics.intervals import Bootstrap
from langdims_jax.metrics.scores import HEADLINE, Judge

FLAGS = flags.FLAGS
flags.DEFINE_string("control", None, "A control, whose model is used.", required=True)
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_string("split", "devtest", "Which sentences.")
flags.DEFINE_integer("sentences", 150, "How many, spread over the split.")
flags.DEFINE_list("langs", None, "By default, all of the control's.")
flags.DEFINE_list(
    "ways", "named,control", "The first is the yardstick. Also protected and adapter."
)
_DECODING, _BATCH = dataclasses.replace(ld.PAPER_DECODING, max_new_tokens=96), 32


def under_peft(name: str, adapter: str, prompts: list[str]) -> list[str]:
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model, outputs = peft.PeftModel.from_pretrained(base, adapter), []
    how = {"max_new_tokens": _DECODING.max_new_tokens, "do_sample": False, "stop_strings": "\n"}
    how["repetition_penalty"] = _DECODING.repetition_penalty
    for start in range(0, len(prompts), _BATCH):
        batch = tokenizer(prompts[start : start + _BATCH], padding=True, return_tensors="pt")
        new = model.generate(**batch, **how, tokenizer=tokenizer)[:, batch.input_ids.shape[1] :]
        outputs += tokenizer.batch_decode(new, skip_special_tokens=True)
    return [output.partition("\n")[0] for output in outputs]


def translate(
    model: ld.LanguageModel, control: ld.Control, way: str, code: str, sources: list[str]
) -> list[str]:
    template = "named" if way == "named" else control.record["settings"]["template"]
    prompts = [ld.fill_template(template, source, code) for source in sources]
    if way == "adapter":
        with tempfile.TemporaryDirectory() as folder:
            ld.export_control(control, folder, "lora", code, model=model)
            return under_peft(control.model["name"], folder, prompts)
    steering = None if way == "named" else ld.Steering(code, protect=way == "protected" or None)
    return ld.generate(model, prompts, control, [steering] * len(prompts), _DECODING)


def show(label: str, rows: dict[str, list]) -> None:
    yardstick = Bootstrap(rows[FLAGS.ways[0]])
    for way, own in rows.items():
        scores = Bootstrap(own)
        figures = ", ".join(f"{y} {scores.estimate(x).value:.2f}" for x, y in HEADLINE.items())
        lead = "{:+.2f} ({:+.2f} to {:+.2f})".format(*scores.lead_over(yardstick, "acc_x_bleu"))
        print(f"{label}, {way}: {figures}; lead in A×B {lead}", flush=True)


def main(_: list[str]) -> None:
    control, pooled = ld.load_control(FLAGS.control), {way: [] for way in FLAGS.ways}
    model = ld.load_model(control.model["name"], dtype="float32")
    for code in FLAGS.langs or control.languages:
        pairs = ld.read_corpus(FLAGS.corpus, ["en", code], split=FLAGS.split).pairs("en", code)
        spread = pairs[:: len(pairs) // FLAGS.sentences][: FLAGS.sentences]
        spread, judge, rows = sorted(spread, key=lambda pair: len(pair[0])), Judge(code), {}
        for way in FLAGS.ways:
            outputs = translate(model, control, way, code, [source for source, _ in spread])
            rows[way] = [
                (source, np.array(judge(output, reference, source).counts))
                for output, (source, reference) in zip(outputs, spread, strict=True)
            ]
            pooled[way] += rows[way]
        show(code, rows)
    show("overall", pooled)


if __name__ == "__main__":
    app.run(main)
