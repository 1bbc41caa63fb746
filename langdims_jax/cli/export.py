"""`langdims export`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Choice, Flags
from langdims_jax.steering.recipe import EXPORT_FORMATS

FLAGS: Flags = {
    "control": (str, "A control file from `langdims find`."),
    "format": (Choice(EXPORT_FORMATS), "Hooks, or a vector for llama.cpp."),
    "lang": (str, "Only this language. A GGUF file holds one."),
    "out": (str, "The .py or .gguf file to write."),
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "control", "format", "out")

    control = ld.load_control(options.as_path(values.control))
    out = ld.export_control(control, values.out, values.format, values.lang)
    return {"out": str(out), "format": values.format}


def render(result: options.Result) -> str:
    if result["format"] == "gguf":
        return f"Give llama.cpp --control-vector {result['out']}."
    return f"Import `steer` from {result['out']}, and generate inside `with steer(model):`."
