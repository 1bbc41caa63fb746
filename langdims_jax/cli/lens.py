"""`langdims lens`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags
from langdims_jax.errors import require_range

_PICTURE_TYPES = (".png", ".svg", ".pdf")


FLAGS: Flags = {
    **options.model_flags(),
    "prompt": (str, "The text to read; \\n is a newline."),
    "out": (str, "A folder for lens.png and lens.csv, or a .png, .svg or .pdf file."),
    "last": (24, "The picture shows this many positions, from the end."),
    **options.CONTROL,
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "prompt", "out")
    require_range("last", values.last, 1, 200)
    overrides, out = options.control_overrides(values), options.as_path(values.out)
    picture = out if out.suffix.lower() in _PICTURE_TYPES else out / "lens.png"
    table, prompt = picture.with_suffix(".csv"), options.with_newlines(values.prompt)

    from langdims_jax.data.languages import is_auto
    from langdims_jax.steering.requests import uses_chat
    from langdims_jax.store.record import claim

    model = options.open_model(values)
    control = ld.load_control(options.as_path(values.control)) if values.control else None
    lang = values.lang
    if control:
        lang = ld.Steering(lang if is_auto(lang) else control.resolve(lang), **overrides)
    chat, other_weights = uses_chat(control, values.chat), values.allow_other_weights
    settings = {"prompt": prompt, "chat": chat, "control": control and control.digest()}
    edits, vector = options.vector_edits(values)
    identity = model.identify(
        settings | {"steering": f"{lang}{vector or ''}"}, {"flags": options.given_flags(values)}
    )
    with claim(table, identity, results=[table, picture]):
        lens = ld.logit_lens(
            model, prompt, control, lang, edits=edits, chat=chat, allow_other_weights=other_weights
        )
        ld.save_lens(lens, picture, last=values.last)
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
