"""A typology study's report.html."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from langdims_jax.errors import require_range
from langdims_jax.report import typology_figures as figures
from langdims_jax.report.figures import house_style
from langdims_jax.report.page import write_page
from langdims_jax.report.typology_answer import answer, summary_rows
from langdims_jax.store.files import Fields
from langdims_jax.typology.analysis import PICTURED
from langdims_jax.typology.design import feature_ids
from langdims_jax.typology.folder import REPORT
from langdims_jax.typology.prediction import DRAWS
from langdims_jax.typology.shuffles import ALPHA, smallest_effect
from langdims_jax.typology.strata import FEWEST_ARRANGEMENTS, FEWEST_MOVABLE
from langdims_jax.typology.study import ModelResult, Study


def write_typology_report(
    study: Study, tsne_features: Sequence[str] | None = None, tsne_layers: Sequence[int] = ()
) -> Path:
    """Writes report.html into the study's folder, and returns its path.

    Args:
        tsne_features: by default 81A and 138A.
        tsne_layers: by default four, evenly spaced up to the last.
    """
    usual = [feature for feature in PICTURED if feature in study.wals.features]
    pictured = usual if tsne_features is None else feature_ids(study.wals, tsne_features)
    models, extent = study.models, study.record["extent"]
    draws = extent["draws"]
    with house_style():
        maps = {
            (model.name, feature): list(figures.maps(study, model, feature, layers))
            for model in models
            for layers in [_map_layers(model, tsne_layers)]
            for feature in pictured
        }
        pictures = {
            "overview": [x for model in models for x in figures.overview(study, model)],
            "differences": [figures.differences(study, model) for model in models if draws],
            "sizes": [figures.sizes(study, model) for model in models],
            "layers": [figures.by_layer(study, model) for model in models if model.layers[1:]],
            "models": [figures.two_models(study)] if models[1:] else [],
            "languages": [each for model in models for each in figures.languages(study, model)],
            "maps": [each for found in maps.values() for each in found],
        }
    tests = len(study.design.features) * len(models[0].layers)
    needed = smallest_effect(draws, tests) if draws else None
    write_page(
        study.path / REPORT,
        "typology.html",
        models=[_summary(study, model) for model in models],
        design=study.design,
        sentences=models[0].vectors[0].shape[1],
        draws=draws,
        nulls=[strata.prefix for strata in study.design.strata],
        titles={x.prefix: f"Shuffled {x.title}" for x in study.design.strata},
        fewest=(FEWEST_MOVABLE, FEWEST_ARRANGEMENTS),
        prediction_draws=DRAWS,
        alpha=ALPHA,
        needed=needed,
        pictures=pictures,
        unmapped=sorted({feature for (_, feature), found in maps.items() if not found}),
        record=json.dumps(study.record["runs"], indent=1, ensure_ascii=False),
    )
    return study.path / REPORT


def _map_layers(model: ModelResult, chosen: Sequence[int]) -> Sequence[int]:
    depth = len(model.vectors[0]) - 1
    for layer in chosen:
        require_range("A t-SNE layer", layer, 0, depth)
    return chosen or sorted({round(depth * n / 3) for n in range(4)})


def _summary(study: Study, model: ModelResult) -> Fields:
    features = figures.last_layer(study.features, model)
    means = {
        key: statistics.fmean(row[key] for row in features)
        for key in ("difference", "shuffled_sd")
        if key in features[0]
    }
    return {
        "name": model.name,
        "layer": model.layers[-1],
        "features": sorted(features, key=lambda row: row.get("difference", 0)),
        "groups": figures.last_layer(study.groups, model),
        "means": means,
        "answer": answer(study, model),
        "summary": summary_rows(study, model),
    }
