"""A stage takes a model and some pairs to a new model folder. A finished one is not run again."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from langdims_jax.errors import InputError
from langdims_jax.finetune import export, loop
from langdims_jax.finetune.batches import Examples
from langdims_jax.finetune.optimiser import Optimiser
from langdims_jax.finetune.pairs import Pair
from langdims_jax.finetune.training import CHECKPOINT_SECONDS, Training
from langdims_jax.finetune.vocabulary import Vocabulary
from langdims_jax.models.t5 import EMBEDDING, HEAD
from langdims_jax.models.t5_weights import Arrays, Blueprint
from langdims_jax.models.tensors import Tensors
from langdims_jax.models.weights import count_parameters, fill
from langdims_jax.runtime.devices import free_bytes, make_mesh
from langdims_jax.runtime.outputs import Fields, claim, digest, exclusive, versions
from langdims_jax.runtime.t5_model import TranslationModel

RECORD = "training.json"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    tasks: Sequence[str]  # the task tokens, one of which starts each source; the last is exported
    train: Sequence[Pair]
    validation: Sequence[Pair] = ()
    spelled: Sequence[str] = ()  # more text whose characters need tokens
    words: Mapping[str, str] = dataclasses.field(default_factory=dict)  # new tokens, with glosses
    trim_to: Sequence[str] | None = None
    files: Mapping[str, Fields] = dataclasses.field(default_factory=dict)  # more for the folder


def run_stage(
    stage: Stage,
    start: TranslationModel,
    training: Training,
    folder: Path,
    devices: int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> Fields:
    """Writes `folder`/model, and returns the record of its training."""
    done, draft = folder / "model", folder / ".model.unfinished"
    settings = {
        "model": start.checkpoint.fingerprint,
        "dtype": start.dtype.name,
        "pairs": digest([stage.train, stage.validation]),
        "vocabulary": digest([stage.spelled, stage.words, stage.trim_to]),
        **dataclasses.asdict(training),
    }
    with exclusive(folder / "model.meta.json"):
        about = {"model": start.describe(), "versions": versions()}
        claim(done, settings, about, taken=done.exists() or any(folder.glob("checkpoints/*")))
        if not done.exists():
            record = _train(stage, start, training, folder, draft, devices, checkpoint_seconds)
            for name, content in {RECORD: record, **stage.files}.items():
                export.write_json(draft / name, content)
            draft.rename(done)
        return json.loads((done / RECORD).read_bytes())


def _train(
    stage: Stage,
    start: TranslationModel,
    training: Training,
    folder: Path,
    draft: Path,
    devices: int | None,
    checkpoint_seconds: float,
) -> Fields:
    vocabulary, mesh = _vocabulary(stage, start), make_mesh(devices or jax.local_device_count())
    config = dataclasses.replace(start.config, vocab_size=vocabulary.rows(start.config.vocab_size))
    blueprint, pipeline = Blueprint(config, HEAD in start.tensors.shapes), vocabulary.pipeline()
    parameters = count_parameters(blueprint.weights)
    if (needed := 16 * parameters) > (free := free_bytes(mesh) // mesh.size):
        raise InputError(
            f"Training takes over {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. Trim "
            "the vocabulary, or use a smaller model."
        )
    examples, held_out = (
        Examples(pairs, pipeline, training.max_length, config.start_token) if pairs else None
        for pairs in (stage.train, stage.validation)
    )
    assert examples
    if any(examples.truncated.values()):
        _log.warning("Cut at %d tokens: %s.", training.max_length, examples.truncated)
    per_epoch = loop.steps_per_epoch(len(examples), training)
    optimiser = Optimiser(blueprint, training, per_epoch * training.max_epochs, start.dtype, mesh)

    def load() -> Arrays:
        tensors = _resized(start.tensors, vocabulary, config.vocab_size, training.seed)
        loaded = fill(blueprint.weights, tensors, np.dtype("f4"), start.mesh)
        return jax.device_put(blueprint.by_layer(loaded), optimiser.everywhere)

    def keep(weights: Arrays) -> None:
        export.write_weights(draft, blueprint, weights)

    with contextlib.closing(loop.Checkpoints(folder / "checkpoints", checkpoint_seconds)) as saves:
        progress = loop.train(
            optimiser, load, examples, held_out, training, saves, keep, stage.name
        )
    raw = start.checkpoint.read_json("config.json")
    export.write_description(draft, raw, blueprint, pipeline, stage.tasks[-1], training.max_length)
    epochs = len(progress.losses) // per_epoch
    return {
        "name": stage.name,
        "pairs": len(examples),
        "truncated": examples.truncated,
        "added": vocabulary.added,
        "vocabulary": len(vocabulary),
        "parameters": parameters,
        "epochs": epochs,
        "kept_epoch": progress.best_epoch if held_out and not training.keep_last else epochs,
        **dataclasses.asdict(progress),
    }


def _vocabulary(stage: Stage, start: TranslationModel) -> Vocabulary:
    vocabulary, pairs = Vocabulary(start.tokenizer.pipeline), [*stage.train, *stage.validation]
    for task in stage.tasks:
        vocabulary.add_task(task)
    if stage.validation:  # a warm-up's output is never read
        vocabulary.spell_exactly(pair.target for pair in pairs)
    vocabulary.add_characters([*(text for pair in pairs for text in pair), *stage.spelled])
    vocabulary.add_words(stage.words)
    if stage.trim_to is not None:
        vocabulary.trim(stage.trim_to)
    return vocabulary


def _resized(tensors: Tensors, vocabulary: Vocabulary, rows: int, seed: int) -> Tensors:
    shapes, readers = dict(tensors.shapes), dict(tensors.readers)
    for name in {EMBEDDING, HEAD} & shapes.keys():
        shapes[name] = rows, shapes[name][1]
        readers[name] = lambda name=name: vocabulary.resize(
            tensors.read(name), seed + (name == HEAD)
        )  # type: ignore[misc]
    return Tensors(shapes, readers)
