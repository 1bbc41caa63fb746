"""`langdims typology`."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags, Repeated
from langdims_jax.errors import InputError, require_range
from langdims_jax.typology.analysis import (
    ACCELERATOR_DRAWS,
    CPU_DRAWS,
    PICTURED,
    VARIANCE,
    Analysis,
)

FLAGS: Flags = {
    **options.model_flags(),
    "other_model": (str, "A second model, to compare with --model."),
    **options.VECTORS,
    "wals": (
        str,
        "The features: wals or grambank, which are downloaded, sample, or a folder of CLDF tables.",
    ),
    "out": (str, "A folder for the tables and report.html."),
    "embeddings": (Repeated(), "Reuse this folder from `embed`. Repeat it for --other_model."),
    "layers": (
        str,
        "SVCCA scores these layers: a list, a range or all. Default: all, or the last if "
        "that is slow.",
    ),
    "features": (list, "Test these features, such as 81A,83A. Default: those of --group, or all."),
    "group": (Repeated(), "Make a group of features, as NAME=1A,2A. It can be repeated."),
    "match": (
        Repeated(),
        "Give a language's WALS code or Glottocode, as LANG=CODE. It can be repeated.",
    ),
    "strict": (
        False,
        "Drop a feature if one language alone has one of its values, as the paper does.",
    ),
    "variance": (VARIANCE, "The share of variance that SVCCA keeps."),
    "draws": (
        int,
        f"Shuffles of each feature, or 0. Default: {CPU_DRAWS} on a CPU, else {ACCELERATOR_DRAWS}.",
    ),
    "within": (
        list,
        "Shuffle within family, genus, area or script; + joins them. Default: family+area+script.",
    ),
    "within_families": (False, "Add family to --within."),
    "seed": (0, "Seeds the shuffles and t-SNE."),
    "tsne_features": (str, f"What t-SNE shows. Default: {','.join(PICTURED)}."),
    "tsne_layers": (str, "The layers that t-SNE shows. Default: four, evenly spaced."),
}


def analysis_from(values: flags.FlagValues) -> Analysis:
    layers = values.layers and values.layers.strip().casefold()
    groups: dict[str, list[str]] = {}
    for name, members in _assignments("group", values.group or []):
        groups.setdefault(name, []).extend(members.split(","))
    matches = (item for each in values.match or [] for item in each.split(","))
    return Analysis(
        **options.fields_of(Analysis, values, without=("layers",)),
        layers=layers if layers in (None, "all") else options.numbers("layers", layers, int),
        groups=groups,
        pooling=options.pooling_from(values),
        matches=dict(_assignments("match", list(matches))),
    )


def run(values: flags.FlagValues) -> options.Result:
    options.require(values, "model", "corpus", "wals", "out")
    analysis = analysis_from(values)
    tsne_layers = options.numbers("tsne_layers", values.tsne_layers or "", int)

    from langdims_jax.report.typology_answer import answer
    from langdims_jax.runtime.states.encoder_model import open_any_model
    from langdims_jax.typology.design import feature_ids

    wals, given = ld.read_wals(values.wals), values.tsne_features
    pictured = None if given is None else feature_ids(wals, given.split(","))
    models = [options.open_any_model(values)]
    if values.other_model:
        shared = options.model_options(values) | {"revision": None}
        models.append(open_any_model(values.other_model, **shared))
    for layer in tsne_layers:
        require_range("A t-SNE layer", layer, 0, min(model.config.layers for model in models))
    study = ld.study_typology(
        models[0],
        values.corpus,
        wals,
        values.out,
        values.langs,
        analysis,
        other_model=models[1] if values.other_model else None,
        embeddings=values.embeddings or (),
        split=values.split,
        about={"flags": options.given_flags(values)},
    )
    return {
        "out": str(study.path),
        "report": str(ld.write_typology_report(study, pictured, tsne_layers)),
        "languages": [language.name for language in study.design.languages],
        "features": len(study.design.features),
        "answer": [line for model in study.models for line in answer(study, model)],
        "groups": study.groups,
        "left_out": [each._asdict() for each in study.design.left_out],
    }


def render(result: options.Result) -> str:
    last = {row["model"]: row["layer"] for row in result["groups"]}
    shown = [row for row in result["groups"] if row["layer"] == last[row["model"]]]
    keys = ["model"] * (len(last) > 1) + ["group", "layer", "features"]
    keys += [k for k in ("difference", "below", "above", "svcca", "shuffled") if k in shown[0]]
    keys += [key for key in shown[0] if key.endswith("_difference")]
    cells = [
        [f"{100 * row[key]:.1f}" if isinstance(row[key], float) else str(row[key]) for key in keys]
        for row in shown
    ]
    summary = (
        f"{result['features']} features on {len(result['languages'])} languages, in points of 100; "
        f"left_out.csv explains {len(result['left_out'])} omissions. See {result['report']}."
    )
    return "\n".join([*options.aligned([keys, *cells]), *result["answer"], summary])


def _assignments(flag: str, items: list[str]) -> list[tuple[str, str]]:
    pairs = [(name.strip(), value.strip()) for name, _, value in (x.partition("=") for x in items)]
    for item, pair in zip(items, pairs, strict=True):
        if not all(pair):
            raise InputError(f"--{flag}={item} must have the form --{flag}=NAME=VALUE.")
    return pairs
