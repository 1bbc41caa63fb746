"""`langdims lens`."""

from absl import flags

from langdims_jax.cli import options
from langdims_jax.errors import require_range

_PICTURE_TYPES = (".png", ".svg", ".pdf")


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_flags(values)
    define, text = options.definer(values), flags.DEFINE_string
    define(text, "prompt", None, "The text to read; \\n is a newline.")
    define(flags.DEFINE_bool, "chat", False, "Wrap the prompt in the model's chat template.")
    define(text, "out", None, "A folder for lens.png and lens.csv, or a .png, .svg or .pdf file.")
    define(flags.DEFINE_integer, "last", 24, "The picture shows this many positions, from the end.")
    options.define_control_flags(values)


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "prompt", "out")
    require_range("last", values.last, 1, 200)
    overrides, out = options.control_overrides(values), options.as_path(values.out)
    picture = out if out.suffix.lower() in _PICTURE_TYPES else out / "lens.png"
    table, prompt = picture.with_suffix(".csv"), options.with_newlines(values.prompt)

    from langdims_jax.report.lens import save_lens
    from langdims_jax.runtime.outputs import claim, exclusive, versions
    from langdims_jax.steering.control import load_control
    from langdims_jax.steering.edits import Steering
    from langdims_jax.steering.lens import logit_lens

    model = options.open_model(values)
    control = load_control(options.as_path(values.control)) if values.control else None
    lang = Steering(control.resolve(values.lang), **overrides) if control else values.lang
    settings = {"prompt": prompt, "chat": values.chat, "control": control and control.digest()}
    settings |= {
        "steering": str(lang),
        "model": model.checkpoint.fingerprint,
        "dtype": model.dtype.name,
    }
    about = {
        "model": model.describe(),
        "flags": options.given_flags(values),
        "versions": versions(),
    }
    if picture.exists() or table.exists():  # other settings are refused before the wait
        claim(table, settings, about, taken=True)
    lens = logit_lens(
        model,
        prompt,
        control,
        lang,
        chat=values.chat,
        allow_other_weights=values.allow_other_weights,
    )
    with exclusive(table):
        claim(table, settings, about, taken=picture.exists() or table.exists())
        save_lens(lens, picture, last=values.last)
    return {"picture": str(picture), "table": str(table), **lens._asdict()}


def render(result: options.Result) -> str:
    layers = zip(result["tokens"], result["probabilities"], strict=True)
    lines = [
        f"{n:>5}  {chances[-1]:11.2f}  {tokens[-1]!r}" for n, (tokens, chances) in enumerate(layers)
    ]
    return "\n".join(
        [
            f"layer  probability  token after {result['inputs'][-1]!r}",
            *lines,
            f"Every position is in {result['table']}; the picture is {result['picture']}.",
        ]
    )
