"""A whole run: the data, the stages in turn, and the test."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from langdims_jax.errors import InputError
from langdims_jax.finetune.assessment import TRANSLATIONS, assess, translate_to
from langdims_jax.finetune.checkpoints import remove_checkpoints
from langdims_jax.finetune.data.lexicon import commonest_words
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.finetune.data.reading import Data
from langdims_jax.finetune.data.vocabulary import Vocabulary
from langdims_jax.finetune.draft.learning import learn_drafter, unfamiliar
from langdims_jax.finetune.stage import Stage, run_stage
from langdims_jax.finetune.training import CHECKPOINT_SECONDS, EPOCHS, Materials, Training
from langdims_jax.finetune.translator.preparation import PREPARATION, Preparation
from langdims_jax.finetune.translator.sheet import KNOWN
from langdims_jax.finetune.translator.translation import Translation
from langdims_jax.hardware.devices import make_mesh
from langdims_jax.hardware.mesh_shape import parse_mesh, training_shape
from langdims_jax.runtime.translate.model import TranslationModel
from langdims_jax.store.files import Fields, has_content, write_json
from langdims_jax.store.record import claim, peek, read_record, record_path
from langdims_jax.store.remote import CHECKPOINTS

METRICS, VERSION = "metrics.json", 1
_RESULTS = (METRICS, "report.html", "outputs.csv", KNOWN, *TRANSLATIONS, "model", CHECKPOINTS)
_CORRECTIONS, _CORRECTING_EPOCHS = 10_000, (3, 10)  # pairs that a network reads to correct drafts
_SEARCHED = 50_000  # training pairs in which dictionary words are counted
_log = logging.getLogger(__name__)
Runner = Callable[[Stage, TranslationModel, Training, Path], TranslationModel]


def finetune_model(
    model: TranslationModel,
    materials: Materials,
    out: str | os.PathLike[str],
    training: Training | None = None,
    *,
    warmup_out: str | os.PathLike[str] | None = None,
    mesh: str | int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    about: Fields | None = None,
) -> Fields:
    """Trains and tests, and writes `out`/model and metrics.json, whose content it returns. The
    same call resumes.

    Args:
        warmup_out: where the first stage is kept, so that several runs can share it.
        mesh: all its devices share each batch, and "2x4" splits weights and moments four ways. By
            default they are split over all devices.
        about: anything more to record with the run.
    """
    training, folder = training or Training(), Path(out).expanduser()
    first = Path(warmup_out).expanduser() if warmup_out else folder / "stages" / "warmup"
    if first.resolve() == folder.resolve():
        raise InputError("warmup_out must be another folder than out.")
    grid = make_mesh(training_shape(parse_mesh(mesh), jax.device_count()))
    results = [folder / name for name in (*_RESULTS, "stages")]
    stored = peek(record_path(folder / METRICS)) if any(map(has_content, results)) else {}
    data, stages = Data(materials, training.seed, stored.get("settings")), []
    if data.is_former and training.max_length == Training.max_length:
        began = stored["settings"]["max_length"]  # 50 was the default then
        training = dataclasses.replace(training, max_length=50) if began == 50 else training
    _log.info("Pairs: %s.", ", ".join(f"{key} {count}" for key, count in data.counts.items()))

    def run(stage: Stage, start: TranslationModel, how: Training, where: Path) -> TranslationModel:
        stages.append(run_stage(stage, start, how, where, grid, checkpoint_seconds))
        if where != folder:  # a finished side stage never resumes
            remove_checkpoints(where / CHECKPOINTS)
        return TranslationModel(where / "model", start.dtype.name, mesh=grid.size)

    epochs = int(np.clip(round(_CORRECTIONS / len(data.splits.train)), *_CORRECTING_EPOCHS))
    usual = epochs if data.has_draft else EPOCHS
    main = dataclasses.replace(training, max_epochs=training.max_epochs or usual)
    identity = model.identify(data.settings() | dataclasses.asdict(main), about)
    with claim(folder, identity, record_path(folder / METRICS), results) as record:
        if data.warmup:
            once = dataclasses.replace(training, max_epochs=1, patience=1, keep_last=True)
            model = run(_warmup_stage(data), model, once, first)
        synthetic = _back_translate(data, model, training, folder, run) if data.monolingual else []
        model = run(_main_stage(data, model, synthetic, folder), model, main, folder)
        metrics = {"version": VERSION, "source": data.langs[0], "target": data.langs[1]}
        metrics |= {"data": data.counts, **assess(data, model, folder), "stages": stages}
        metrics |= record.fields["runs"][-1]
        write_json(folder / METRICS, metrics)
    return metrics


def task_token(source: str, target: str) -> str:
    return f"<{source}2{target}>".replace(" ", "_")


def _tagged(task: str, pairs: Sequence[Pair]) -> list[Pair]:
    return [Pair(task + source, target) for source, target in pairs]


def _warmup_stage(data: Data) -> Stage:
    tasks = [task_token(*data.warmup_langs[::-1]), task_token(*data.warmup_langs)]
    forward = np.random.default_rng([data.seed, 1]).random(len(data.warmup)) < 0.5
    pairs = [
        Pair(tasks[1] + first, second) if is_forward else Pair(tasks[0] + second, first)
        for (first, second), is_forward in zip(data.warmup, forward, strict=True)
    ]
    return Stage("warm-up", tasks, pairs, trim_to=data.training_texts())


def _back_translate(
    data: Data, start: TranslationModel, training: Training, folder: Path, run: Runner
) -> list[Pair]:
    """Trains the reverse direction, and gives each monolingual sentence a source with it."""
    task, where = task_token(*data.langs[::-1]), folder / "stages" / "reverse"
    train, validation = (_tagged(task, [Pair(b, a) for a, b in x]) for x in data.splits[:2])
    stage = Stage(
        "reverse",
        [task],
        train,
        validation,
        data.monolingual,
        trim_to=data.training_texts(),
        translations=["sources.jsonl"],
    )
    reverse = run(stage, start, training, where)
    job = Translation(reverse, data.monolingual, truncate=True, num_beams=1)
    sources = translate_to(where / stage.translations[0], job)
    return [
        pair for pair in map(Pair, sources, data.monolingual, strict=True) if pair.source.strip()
    ]


def _main_stage(
    data: Data, start: TranslationModel, synthetic: Sequence[Pair], folder: Path
) -> Stage:
    materials, words, substitutions = data.materials, {}, None
    if data.lexicon:
        counts = data.lexicon.attested(data.splits.train[:_SEARCHED])
        can_add = Vocabulary(start.tokenizer.pipeline).can_add
        words = commonest_words(counts, materials.lexicon_tokens, can_add)
        if materials.substitute:
            substitutions = {x: [y[0]] for x, y in data.lexicon.preferring(counts).words.items()}
    knowledge = _knowledge(data, folder / "stages" / "draft.json") if data.has_draft else None
    preparation = Preparation(materials.remove_source_spaces, substitutions, knowledge)
    task, drafter = task_token(*data.langs), preparation.drafter

    def prepared(pairs: Sequence[Pair], is_known: bool = False) -> list[Pair]:
        sources, drafts = [preparation.clean(pair.source) for pair in pairs], []
        if drafter:
            drafters = unfamiliar(drafter, sources) if is_known else [drafter] * len(sources)
            drafts = [x.drafts(text)[0].text for x, text in zip(drafters, sources, strict=True)]
        inputs = preparation.inputs(sources, drafts)
        return [Pair(task + text, pair.target) for text, pair in zip(inputs, pairs, strict=True)]

    entries = [word for listed in data.entries.values() for word in listed]
    return Stage(
        "main",
        [task],
        prepared([*data.splits.train, *synthetic], is_known=True),
        prepared(data.splits.validation),
        spelled=[text for pair in prepared(data.splits.test) for text in pair] + entries,
        words=words,
        trim_to=data.training_texts(),
        files={PREPARATION: preparation.stored()},
        translations=TRANSLATIONS,
        copies=data.has_draft,
    )


def _knowledge(data: Data, path: Path) -> Fields:
    """It is kept, since another machine could tune it otherwise and then not resume."""
    if not path.exists():
        _log.info("Learning a draft from the dictionary and the pairs.")
        drafter = learn_drafter(data.splits.train, data.entries)
        write_json(path, {"version": VERSION, "knowledge": dataclasses.asdict(drafter.knowledge)})
    return read_record(path, "is damaged; delete it", VERSION)["knowledge"]
