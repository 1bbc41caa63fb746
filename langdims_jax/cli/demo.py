"""`langdims demo`."""

from absl import flags

from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags
from langdims_jax.steering.methods import get_method
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.templates import template_text

# The 135M and 360M models change language too, but lose most of the meaning.
_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Choosing takes long on a laptop, so this is what tuning DiffMean for French chose on this model.
_QUICK = Recipe("diffmean", layer=13, alpha=0.7, sentences=16)


FLAGS: Flags = {
    **options.model_flags(_MODEL),
    "langs": (["fr", "es"], "Steer into these languages of the built-in sample."),
    "compare": (False, "Also distil a control, which takes minutes."),
}


def run(values: flags.FlagValues) -> options.Result:
    from langdims_jax.steering.demo import demonstrate

    recipes = {"": _QUICK if values.model == _MODEL else Recipe(tuning_sentences=10)}
    if values.compare:
        recipes[", distilled"] = Recipe("distilled", alpha=1.2)
    control, outputs, scores = demonstrate(options.open_model(values), values.langs, recipes)
    usual = control.record["settings"]["method"]
    return {
        "model": values.model,
        "prompt": template_text(_QUICK.template),
        "methods": {
            x: (own.tuning or {}).get("method", usual) for x, own in control.languages.items()
        },
        "k": max(own.size for own in control.languages.values()),
        "width": control.model["width"],
        "outputs": outputs,
        "scores": {name: {"acc": own.acc, "chrf": own.chrf} for name, own in scores.items()},
    }


def render(result: options.Result) -> str:
    labels = dict.fromkeys(get_method(name).label for name in result["methods"].values())
    lines = [
        f"The prompt names no language: {result['prompt']!r}",
        f"The control ({', '.join(labels)}) was found on other sentences than these.",
    ]
    width = 3 + max(len(name) for outputs in result["outputs"].values() for name in outputs)
    for source, outputs in result["outputs"].items():
        lines += ["", source, *(f"  {name:<{width}}{output}" for name, output in outputs.items())]
    lines += ["", f"On these {len(result['outputs'])} sentences:"]
    for name, own in result["scores"].items():
        lines.append(f"  {name:<{width}}{own['acc']:.0f}% in the language, chrF {own['chrf']:.1f}")
    return "\n".join(lines)
