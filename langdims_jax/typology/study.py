"""The typology study: sentence vectors, means by WALS value, SVCCA, and the shuffle test."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from langdims_jax.data.corpus import Corpus
from langdims_jax.data.languages import language_code
from langdims_jax.errors import InputError
from langdims_jax.runtime.states.encoder_model import AnyModel
from langdims_jax.store.files import Fields
from langdims_jax.store.identity import Identity, digest
from langdims_jax.store.record import exclusive, peek
from langdims_jax.typology import tables
from langdims_jax.typology.analysis import ACCELERATOR_DRAWS, CPU_DRAWS, Analysis
from langdims_jax.typology.batched import Stack, as_matrix, pairs_of, singles
from langdims_jax.typology.design import Design, Group, LeftOut, make_design, match_languages
from langdims_jax.typology.folder import RECORD, StudyFolder, kept_study
from langdims_jax.typology.prediction import prediction_rows
from langdims_jax.typology.strata import script_of
from langdims_jax.typology.svcca import TooFewSamples
from langdims_jax.typology.vectors.folder import VectorFolder, stored_sentences
from langdims_jax.typology.vectors.texts import Text, read_texts
from langdims_jax.typology.wals import Wals, read_wals

_log = logging.getLogger(__name__)
_PATIENCE = 600  # seconds
PathLike = str | os.PathLike[str]


@dataclasses.dataclass
class ModelResult:
    name: str
    layers: list[int]  # those that are scored
    vectors: list[Float[np.ndarray, "layers+1 sentences width"]]  # by language, mapped
    similarity: Float[np.ndarray, "languages languages"] | None = None  # at the last of `layers`


@dataclasses.dataclass(frozen=True)
class Study:
    """A finished study. `features`, `groups` and `predictions` are the rows of its tables."""

    path: Path
    record: Fields
    wals: Wals
    design: Design
    models: list[ModelResult]
    features: list[Fields]  # the rows of features.csv
    groups: list[Fields]  # of groups.csv
    predictions: list[Fields]  # and of predictions.csv


def study_typology(
    model: AnyModel,
    corpus: PathLike | Corpus,
    wals: PathLike | Wals,
    out: PathLike,
    langs: Iterable[str] | None = None,
    analysis: Analysis | None = None,
    *,
    other_model: AnyModel | None = None,
    embeddings: Sequence[PathLike] | PathLike = (),
    split: str | None = None,
    about: Fields | None = None,
) -> Study:
    """Scores WALS features, and writes the tables to `out`. The same call resumes.

    Args:
        langs: by default, every language of the corpus that WALS and the models have.
        other_model: a second model, scored on the same languages and shuffles.
        embeddings: for each model, a folder of vectors to reuse and add to.
        about: anything more to record with the study.
    """
    analysis, path = analysis or Analysis(), Path(out).expanduser()
    models = [model, other_model] if other_model else [model]
    is_cpu = jax.default_backend() == "cpu"
    for each in models:
        analysis.layers_of(each.config.layers)  # which refuses a layer that it lacks
    draws = (
        (CPU_DRAWS if is_cpu else ACCELERATOR_DRAWS) if analysis.draws is None else analysis.draws
    )
    wals = wals if isinstance(wals, Wals) else read_wals(wals)
    folders = _vector_folders(path, embeddings, len(models))
    stored = stored_sentences(folders[0])
    texts = read_texts(corpus, langs, split, True, analysis.sentences, stored)

    with exclusive(path / RECORD), contextlib.ExitStack() as stack:
        stores = [
            VectorFolder(folder, each, analysis.pooling, about)
            for each, folder in zip(models, folders, strict=True)
        ]
        began = peek(path / RECORD).get("extent", {})
        is_former = "within_families" in began  # up to 0.6; it keeps the defaults of its time
        if is_former and analysis.within is None:
            analysis = dataclasses.replace(analysis, within=())
        design, texts = _design(wals, texts, stores, analysis)
        identity = _identity(stores, design, texts, analysis, about)
        seconds = _cpu_seconds(design, draws, len(texts[0].sentences), models) * is_cpu
        layers = [analysis.layers_of(x.config.layers, seconds > _PATIENCE) for x in models]
        if is_former and analysis.layers is None and len(began["layers"]) == len(models):
            layers = began["layers"]
        elif analysis.layers is None and seconds > _PATIENCE:
            _log.info(
                "SVCCA takes the last layer, as all would take about %.0f minutes.", seconds / 60
            )
        within = [strata.name for strata in design.strata[1:]]
        extent: Fields = {"layers": layers, "draws": draws, "within": within}
        extent |= {"within_families": "family" in within} if is_former else {}
        own = [each for each in folders if each.parent == path]
        record = stack.enter_context(kept_study(path, identity, extent, own))
        folder = StudyFolder(path)
        for store in stores:
            store.require_same()
        results = []
        for name, store, scored in zip(_labels(models), stores, layers, strict=True):
            store.fill(only=[text.name for text in texts])
            results.append(ModelResult(name, scored, [store.open(text) for text in texts]))
        nulls = [tables.Null.of(design, each, draws, analysis.seed) for each in design.strata]
        devices = model.shape.size // jax.process_count()
        left_out = _measure(folder, design, nulls, results, analysis.variance, devices)
        design = dataclasses.replace(design, left_out=[*design.left_out, *left_out])
        rows = _write_tables(folder, design, nulls, results, analysis.seed)
    return Study(path, record.fields, wals, design, results, *rows)


def _cpu_seconds(design: Design, draws: int, sentences: int, models: Sequence[AnyModel]) -> float:
    """SVCCA in every layer on two cores. It is reckoned and not timed, so that a run resumes."""
    means = sum(len(x.values) for x in design.features) * (1 + draws * len(design.strata))
    seconds = 0.0
    for config in (model.config for model in models):
        short, long = sorted((sentences, config.width))
        operations = short**2 * (long + 10 * short) + 10 * len(design.languages) * short * long
        seconds += means * (config.layers + 1) * operations / 1e11
    return seconds


def _vector_folders(out: Path, given: Sequence[PathLike] | PathLike, count: int) -> list[Path]:
    """By default the vectors are kept with the study, where `embed` may have put them already."""
    named = [given] if isinstance(given, str | os.PathLike) else list(given)
    if len(named) > count:
        raise InputError("There are more folders of embeddings than models.")
    first = out if any(out.glob("*.npy.meta.json")) else out / "embeddings"
    usual = [first, out / "other_embeddings"][len(named) : count]
    folders = [Path(folder).expanduser() for folder in named] + usual
    if len({folder.resolve() for folder in folders}) < count:
        raise InputError("Each model needs a folder of embeddings of its own.")
    return folders


def _design(
    wals: Wals, texts: Sequence[Text], stores: Sequence[VectorFolder], analysis: Analysis
) -> tuple[Design, list[Text]]:
    by_name = {text.name: text for text in texts}
    scripts = {text.name: script_of(text.sentences[:100]) for text in texts}
    languages, left_out = match_languages(wals, by_name, analysis.matches, scripts)
    make_design(wals, languages, left_out, analysis)  # refuses before anything is tokenised
    for store in stores:
        lacking = store.request([by_name[lang.name] for lang in languages], any_spelling=True)
        left_out += [LeftOut("language", name, reason) for name, reason in lacking.items()]
        languages = [lang for lang in languages if lang.name not in lacking]
    for each in left_out:
        _log.warning("Left out %s. %s", each.name, each.reason)
    design = make_design(wals, languages, left_out, analysis)
    return design, [by_name[lang.name] for lang in languages]


def _identity(
    stores: Sequence[VectorFolder],
    design: Design,
    texts: Sequence[Text],
    analysis: Analysis,
    about: Fields | None,
) -> Identity:
    models = [store.identity for store in stores]
    settings = {
        "models": [[each.settings["model"], each.settings["dtype"]] for each in models],
        "languages": [[language_code(x.name), x.wals.id, x.wals.family] for x in design.languages],
        "sentences": digest([text.sentences for text in texts]),
        "features": {feature.id: feature.values for feature in design.features},
        "groups": {feature.id: feature.group for feature in design.features},
        "variance": analysis.variance,
        "seed": analysis.seed,
        "final_norm": analysis.pooling.final_norm,
        "skip_first_token": any(each.settings["skip_first_token"] for each in models),
    }
    return Identity(
        settings,
        {"models": [each.about["model"] for each in models], **(about or {})},
        {"models": [[each.former["model"], each.settings["dtype"]] for each in models]},
    )


def _labels(models: Sequence[AnyModel]) -> list[str]:
    """The shortest names that tell the models apart."""
    names = [model.checkpoint.name for model in models]
    numbered = [f"{Path(name).name} ({number})" for number, name in enumerate(names, 1)]
    options = [Path(name).name for name in names], names, numbered
    return next(labels for labels in options if len(set(labels)) == len(models))


def _measure(
    folder: StudyFolder,
    design: Design,
    nulls: Sequence[tables.Null],
    results: Sequence[ModelResult],
    variance: float,
    devices: int,
) -> list[LeftOut]:
    """Scores the pairs that the folder lacks. Returns why languages could not be compared."""
    names, left_out = [lang.name for lang in design.languages], []
    sets = [list(feature.values.values()) for feature in design.features]
    sets += [groups for null in nulls for draw in null.draws for groups in draw]

    def fill(number: int, layer: int, wanted: Sequence[Sequence[Group]], label: str) -> None:
        known = folder.scores(number, layer)
        unique = dict.fromkeys(tuple(sorted(groups)) for groups in wanted)
        if not (missing := [x for x in unique if not all(p in known for p in pairs_of(x))]):
            return
        matrices = [vectors[layer] for vectors in results[number].vectors]
        total = sum(len(pairs_of(groups)) for groups in missing)
        with tqdm(total=total, desc=f"{label}, layer {layer}", unit=" pairs", disable=None) as bar:
            for scores in Stack(matrices, names, variance, devices).compare(missing):
                folder.add(number, layer, scores)
                bar.update(len(scores))

    for number, result in enumerate(results):
        for layer in result.layers:
            fill(number, layer, sets, "features")
        try:
            fill(number, result.layers[-1], [singles(len(names))], "languages")
            result.similarity = as_matrix(folder.scores(number, result.layers[-1]), len(names))
        except TooFewSamples as error:  # single languages keep more directions than means do
            left_out.append(LeftOut("similarity", result.name, str(error)))
            _log.warning("Languages are not compared with each other. %s", error)
    return left_out


def _write_tables(
    folder: StudyFolder,
    design: Design,
    nulls: Sequence[tables.Null],
    results: Sequence[ModelResult],
    seed: int,
) -> tuple[list[Fields], list[Fields], list[Fields]]:
    features: list[Fields] = []
    predictions: list[Fields] = []
    pairs: list[Fields] = []
    similarity: list[Fields] = []
    names = [lang.name for lang in design.languages]
    for number, result in enumerate(results):
        by_layer = {layer: folder.scores(number, layer) for layer in result.layers}
        samples, named = result.vectors[0].shape[1], {"model": result.name}
        features += tables.feature_rows(design, nulls, by_layer, samples, result.name)
        for layer, scores in by_layer.items():
            pairs += tables.pair_rows(design, scores, where := named | {"layer": layer})
        means = np.array([vectors.mean(1, dtype="f8") for vectors in result.vectors])
        for name in np.array(names)[~np.isfinite(means).all((1, 2))]:
            raise InputError(f"The vectors of {name} have NaN or infinity. Delete them.")
        predictions += [named | row for row in prediction_rows(design, means, seed)]
        if result.similarity is not None:
            similarity += [
                {**where, "lang": name, **dict(zip(names, row, strict=True))}
                for name, row in zip(names, result.similarity.tolist(), strict=True)
            ]
    groups = list(tables.group_rows(features, nulls))
    folder.save_tables(
        features=features,
        groups=groups,
        predictions=predictions,
        pairs=pairs,
        languages=tables.language_rows(design),
        similarity=similarity,
        left_out=[each._asdict() for each in design.left_out],
    )
    return features, groups, predictions
