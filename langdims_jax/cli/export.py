"""`langdims export`."""

from absl import flags

from langdims_jax.cli import options
from langdims_jax.steering.recipe import EXPORT_FORMATS


def define_flags(values: flags.FlagValues) -> None:
    define, text = options.definer(values), flags.DEFINE_string
    define(text, "control", None, "A control file from `langdims find`.")
    define(flags.DEFINE_enum, "format", None, EXPORT_FORMATS, "Hooks, or a vector for llama.cpp.")
    define(text, "lang", None, "Only this language. A GGUF file holds one.")
    define(text, "out", None, "The .py or .gguf file to write.")


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "control", "format", "out")

    from langdims_jax.steering.control import load_control
    from langdims_jax.steering.export import export_control

    control = load_control(options.as_path(values.control))
    out = export_control(control, values.out, values.format, values.lang)
    return {"out": str(out), "format": values.format}


def render(result: options.Result) -> str:
    if result["format"] == "gguf":
        return f"Give llama.cpp --control-vector {result['out']}."
    return f"Import `steer` from {result['out']}, and generate inside `with steer(model):`."
