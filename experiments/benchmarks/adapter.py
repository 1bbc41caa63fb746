"""A control's exported LoRA adapter under PEFT, beside the control itself, on FLORES devtest.

python experiments/benchmarks/adapter.py --control=control.safetensors
"""

import tempfile

import peft
import transformers
from absl import app, flags

import langdims_jax as ld

FLAGS = flags.FLAGS
flags.DEFINE_string("control", None, "One that adds, for one language.", required=True)
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_integer("sentences", 96, "How many, spread over the split.")
_LIMIT, _BATCH = 64, 48


def under_peft(name: str, adapter: str, prompts: list[str]) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model, outputs = peft.PeftModel.from_pretrained(base, adapter), []
    how = {"max_new_tokens": _LIMIT, "do_sample": False, "stop_strings": "\n"}
    for start in range(0, len(prompts), _BATCH):
        batch = tokenizer(prompts[start : start + _BATCH], padding=True, return_tensors="pt")
        new = model.generate(**batch, **how, tokenizer=tokenizer)[:, batch.input_ids.shape[1] :]
        outputs += tokenizer.batch_decode(new, skip_special_tokens=True)
    return [output.partition("\n")[0] for output in outputs]


def main(_: list[str]) -> None:
    control = ld.load_control(FLAGS.control)
    model, code = ld.load_model(control.model["name"], dtype="float32"), control.resolve(None)
    pairs = ld.read_corpus(FLAGS.corpus, ["en", code], split="devtest").pairs("en", code)
    spread = pairs[:: len(pairs) // FLAGS.sentences][: FLAGS.sentences]
    sources, references = zip(*sorted(spread, key=lambda pair: len(pair[0])), strict=True)
    prompts = [ld.fill_template(control.record["settings"]["template"], x) for x in sources]
    with tempfile.TemporaryDirectory() as folder:
        ld.export_control(control, folder, "lora", model=model)
        sides = {
            "langdims": ld.generate(model, prompts, control, code, ld.Decoding(_LIMIT, "\n")),
            "the adapter": under_peft(control.model["name"], folder, prompts),
        }
    for name, outputs in sides.items():
        scores = ld.score(outputs, code, references)
        print(f"{name}: ACC {scores.acc:.1f}, chrF {scores.chrf:.1f}")


if __name__ == "__main__":
    app.run(main)
