"""`langdims demo`."""

from absl import flags

from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.templates import template_text

# The 135M and 360M models change language too, but lose most of the meaning.
_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Tuning this model takes minutes on a laptop, so its layer and alpha are given.
_QUICK = Recipe("paper", layer=16, alpha=0.15, sentences=32)


FLAGS: Flags = {
    **options.model_flags(_MODEL),
    "langs": (["fr", "es"], "Languages of the sample."),
    "compare": (False, "Also distil a control, which takes minutes."),
}


def run(values: flags.FlagValues) -> options.Result:
    from langdims_jax.steering.demo import demonstrate

    recipe = _QUICK if values.model == _MODEL else Recipe("paper", tuning_sentences=10)
    control, outputs = demonstrate(options.open_model(values), values.langs, recipe, values.compare)
    return {
        "model": values.model,
        "prompt": template_text(recipe.template),
        "k": control.record["settings"]["k"],
        "width": control.model["width"],
        "outputs": outputs,
    }


def render(result: options.Result) -> str:
    lines = [
        f"The prompt names no language: {result['prompt']!r}",
        f"Steering overwrites {result['k']} of {result['width']} dimensions at one layer.",
    ]
    width = 3 + max(len(name) for outputs in result["outputs"].values() for name in outputs)
    for source, outputs in result["outputs"].items():
        lines += ["", source, *(f"  {name:<{width}}{output}" for name, output in outputs.items())]
    return "\n".join(lines)
