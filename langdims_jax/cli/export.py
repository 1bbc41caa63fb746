"""`langdims export`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Choice, Flags
from langdims_jax.steering.recipe import EXPORT_FORMATS

FLAGS: Flags = {
    "control": (str, "The control, as `langdims find` saved it."),
    "format": (Choice(EXPORT_FORMATS), "Write hooks, a vector for llama.cpp, or a PEFT adapter."),
    "lang": (str, "Export only this language. A GGUF file or an adapter holds just one."),
    "out": (str, "The .py or .gguf file, or the adapter's folder."),
    **{name: options.model_flags()[name] for name in ("model", "revision", "dtype", "mesh")},
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "control", "format", "out")

    control = ld.load_control(options.as_path(values.control))
    model = options.open_model(values) if values.format == "lora" and values.model else None
    out = ld.export_control(control, values.out, values.format, values.lang, model=model)
    return {"out": str(out), "format": values.format}


def render(result: options.Result) -> str:
    if result["format"] == "gguf":
        return f"Give llama.cpp --control-vector {result['out']}."
    if result["format"] == "lora":
        return f"{result['out']} is a LoRA adapter. Load it with PEFT."
    return f"Import `steer` from {result['out']}, and generate inside `with steer(model, lang):`."
