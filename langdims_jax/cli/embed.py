"""`langdims embed`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags

FLAGS: Flags = {
    **options.model_flags(),
    **options.VECTORS,
    "out": (str, "A folder for <lang>.npy."),
}


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "corpus", "out")

    from langdims_jax.hardware.hosts import is_leader
    from langdims_jax.store.files import open_array

    paths = ld.embed_corpus(
        options.open_any_model(values),
        values.corpus,
        values.out,
        values.langs,
        split=values.split,
        sentences=values.sentences,
        pooling=options.pooling_from(values),
        about={"flags": options.given_flags(values)},
    )
    if not is_leader():
        return {}
    return {
        "files": {lang: str(path) for lang, path in paths.items()},
        "shapes": {lang: open_array(path).shape for lang, path in paths.items()},
    }


def render(result: options.Result) -> str:
    return "\n".join(f"{path}  {result['shapes'][lang]}" for lang, path in result["files"].items())
