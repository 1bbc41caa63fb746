"""A whole run: the data, the stages in turn, and the test."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from langdims_jax.errors import InputError
from langdims_jax.finetune import evaluation
from langdims_jax.finetune.checkpoints import remove_checkpoints
from langdims_jax.finetune.data.lexicon import commonest_words
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.finetune.data.reading import SPLIT_BY, Data
from langdims_jax.finetune.data.vocabulary import Vocabulary
from langdims_jax.finetune.stage import Stage, run_stage
from langdims_jax.finetune.training import CHECKPOINT_SECONDS, Materials, Training
from langdims_jax.finetune.translation import PREPARATION, Preparation, Translation
from langdims_jax.hardware.devices import make_mesh
from langdims_jax.hardware.mesh_shape import parse_mesh, training_shape
from langdims_jax.hardware.shared_output import pooled
from langdims_jax.runtime.translate.model import TranslationModel
from langdims_jax.store.files import Fields, has_content, write_csv, write_json
from langdims_jax.store.generations import read_generations, write_generations
from langdims_jax.store.identity import digest
from langdims_jax.store.record import claim, peek, record_path
from langdims_jax.store.remote import CHECKPOINTS

METRICS, VERSION = "metrics.json", 1
_RESULTS = (METRICS, "report.html", "outputs.csv", "test.jsonl", "model", CHECKPOINTS, "stages")
_SHOWN = 200  # test sentences that metrics.json holds, for the report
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
    results = [folder / name for name in _RESULTS]
    stored = peek(record_path(folder / METRICS)) if any(map(has_content, results)) else {}
    is_former = SPLIT_BY not in stored.get("settings", {SPLIT_BY: None})
    if is_former and (training.max_length, stored["settings"]["max_length"]) == (
        Training.max_length,
        50,
    ):
        training = dataclasses.replace(training, max_length=50)  # the default when it began
    data, stages = Data(materials, training.seed, is_former), []
    _log.info("Pairs: %s.", ", ".join(f"{key} {count}" for key, count in data.counts.items()))

    def run(stage: Stage, start: TranslationModel, how: Training, where: Path) -> TranslationModel:
        stages.append(run_stage(stage, start, how, where, grid, checkpoint_seconds))
        if where != folder:  # a finished side stage never resumes
            remove_checkpoints(where / CHECKPOINTS)
        return TranslationModel(where / "model", start.dtype.name, mesh=grid.size)

    identity = model.identify(data.settings() | dataclasses.asdict(training), about)
    with claim(folder, identity, record_path(folder / METRICS), results) as record:
        if data.warmup:
            once = dataclasses.replace(training, max_epochs=1, patience=1, keep_last=True)
            model = run(_warmup_stage(data), model, once, first)
        synthetic = _back_translate(data, model, training, folder, run) if data.monolingual else []
        model = run(_main_stage(data, model, synthetic), model, training, folder)
        metrics = {"version": VERSION, "source": data.langs[0], "target": data.langs[1]}
        metrics |= {"data": data.counts, **_test(data, model, folder), "stages": stages}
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
        translations="sources.jsonl",
    )
    reverse = run(stage, start, training, where)
    sources = _translate_to(where / stage.translations, reverse, data.monolingual, num_beams=1)
    return [
        pair for pair in map(Pair, sources, data.monolingual, strict=True) if pair.source.strip()
    ]


def _main_stage(data: Data, start: TranslationModel, synthetic: Sequence[Pair]) -> Stage:
    materials, words, substitutions = data.materials, {}, None
    if data.lexicon:
        counts = data.lexicon.attested(data.splits.train[:_SEARCHED])
        can_add = Vocabulary(start.tokenizer.pipeline).can_add
        words = commonest_words(counts, materials.lexicon_tokens, can_add)
        if materials.substitute:
            substitutions = {x: [y[0]] for x, y in data.lexicon.preferring(counts).words.items()}
    preparation = Preparation(materials.remove_source_spaces, substitutions)
    task = task_token(*data.langs)

    def prepared(pairs: Sequence[Pair]) -> list[Pair]:
        sources = preparation.apply([pair.source for pair in pairs])
        return [
            Pair(task + source, pair.target) for source, pair in zip(sources, pairs, strict=True)
        ]

    return Stage(
        "main",
        [task],
        prepared([*data.splits.train, *synthetic]),
        prepared(data.splits.validation),
        spelled=[text for pair in prepared(data.splits.test) for text in pair],
        words=words,
        trim_to=data.training_texts(),
        files={PREPARATION: dataclasses.asdict(preparation)},
    )


def _translate_to(
    path: Path, model: TranslationModel, texts: Sequence[str], num_beams: int | None = None
) -> list[str]:
    """A text that is over the model's length is cut, so that it cannot undo a finished training."""
    job = Translation(model, texts, truncate=True, num_beams=num_beams)
    rows = [{"prompt": text} for text in texts]
    write_generations(path, rows, model.identify(job.settings), job.run, pooled)
    return [row["output"] for row in read_generations(path)]


def _test(data: Data, model: TranslationModel, folder: Path) -> Fields:
    test = data.splits.test
    sources = [pair.source for pair in test]
    outputs = {
        "model": _translate_to(folder / Stage.translations, model, sources),
        "nearest": evaluation.nearest_translations(data.splits.train, sources),
        "copy": sources,
    }
    rows = [
        {"source": source, "reference": reference, "output": output, "nearest": nearest}
        for (source, reference), output, nearest in zip(
            test, outputs["model"], outputs["nearest"], strict=True
        )
    ]
    write_csv(folder / "outputs.csv", rows)
    results = evaluation.evaluate(test, outputs, data.langs[1], data.lexicon)
    return results | {"test_set": digest(test), "examples": rows[:_SHOWN]}
