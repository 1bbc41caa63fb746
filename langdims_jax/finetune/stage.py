"""A stage takes a model and some pairs to a new model folder. A finished one is not run again."""

import contextlib
import dataclasses
import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from langdims_jax.errors import InputError
from langdims_jax.finetune import export, loop
from langdims_jax.finetune.checkpoints import Checkpoints
from langdims_jax.finetune.data.batches import Examples
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.finetune.data.vocabulary import Vocabulary
from langdims_jax.finetune.optimiser import Optimiser
from langdims_jax.finetune.training import CHECKPOINT_SECONDS, Training
from langdims_jax.hardware import hosts
from langdims_jax.hardware.devices import MODEL_AXIS, free_bytes
from langdims_jax.models.loading.tensors import Tensors
from langdims_jax.models.loading.weights import count_parameters, fill
from langdims_jax.models.t5.network import EMBEDDING, HEAD
from langdims_jax.models.t5.weights import Arrays, Blueprint
from langdims_jax.runtime.translate.model import TranslationModel
from langdims_jax.store.files import Fields, publish_folder, write_json
from langdims_jax.store.identity import digest
from langdims_jax.store.record import claim, record_path
from langdims_jax.store.remote import CHECKPOINTS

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
    translations: Sequence[str] = ()  # the files that hold those of its model
    copies: bool = False  # its targets are mostly copied from its sources


def run_stage(
    stage: Stage,
    start: TranslationModel,
    training: Training,
    folder: Path,
    mesh: Mesh,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> Fields:
    """Writes `folder`/model, and returns the record of its training."""
    done, draft = folder / "model", folder / ".model.unfinished"
    settings = {
        "pairs": digest([stage.train, stage.validation]),
        "vocabulary": digest([stage.spelled, stage.words, stage.trim_to]),
        **dataclasses.asdict(training),
        "max_epochs": training.epochs,
    }
    identity = start.identify(settings)
    hosts.require_same("their training data", lambda: identity.settings)
    with claim(done, identity, record_path(done), [done, folder / CHECKPOINTS]):
        if not (done / RECORD).exists():  # in a bucket, a folder arrives file by file
            for name in stage.translations:  # an earlier model's
                (folder / name).unlink(missing_ok=True)
            checkpoints = Checkpoints(folder / CHECKPOINTS, checkpoint_seconds)
            with contextlib.closing(checkpoints):
                lazy = checkpoints.progress.version > 1
                Trainee(stage, start, training, mesh, lazy).train(checkpoints, draft)
            shutil.rmtree(done, ignore_errors=True)
            publish_folder(draft, done)
        return json.loads((done / RECORD).read_bytes())


class Trainee:
    """A model with a stage's vocabulary, its examples and its optimiser."""

    def __init__(
        self,
        stage: Stage,
        start: TranslationModel,
        training: Training,
        mesh: Mesh,
        lazy: bool = True,
    ) -> None:
        self._stage, self._start, self._training = stage, start, training
        self._vocabulary = _vocabulary(stage, start)
        rows, self._pipeline = (
            self._vocabulary.rows(start.config.vocab_size),
            self._vocabulary.pipeline(),
        )
        config = dataclasses.replace(start.config, vocab_size=rows)
        self._mesh, shards = mesh, mesh.shape[MODEL_AXIS]
        self._blueprint = Blueprint(config, HEAD in start.tensors.shapes, shards)
        needed = 12 * count_parameters(self._blueprint.weights) // shards
        free = free_bytes(mesh) // mesh.size
        if needed > free:  # weights, gradients and two moments, of all but unused embeddings
            raise InputError(
                f"Training takes over {needed / 1e9:.1f} GB a device, but {free / 1e9:.1f} GB are "
                "free. Trim the vocabulary, or use more devices or a smaller model."
            )
        self.examples = self._tokenise(stage.train, lazy)
        if not self.examples.is_lazy and any(cut := self.examples.truncated().values()):
            _log.warning("%d sources and %d targets are cut at max_length.", *cut)
        self._held_out = self._tokenise(stage.validation) if stage.validation else None
        tokens = np.union1d(self.examples.tokens, (self._held_out or self.examples).tokens)
        self._per_epoch = loop.steps_per_epoch(len(self.examples), training)
        steps = self._per_epoch * training.epochs
        self.optimiser = Optimiser(self._blueprint, training, steps, start.dtype, mesh, tokens)

    def load(self) -> Arrays:
        loaded = fill(self._blueprint.weights, self._tensors(), np.dtype("f4"), self._mesh)
        return self._blueprint.by_layer(loaded)

    def train(self, checkpoints: Checkpoints, folder: Path) -> None:
        """Writes the model that is kept, and the record of its training, to `folder`."""
        stage, training, blueprint = self._stage, self._training, self._blueprint
        held_out = self._held_out

        def keep(weights: Arrays) -> None:
            whole = self.optimiser.whole(weights, self._tensors().read(EMBEDDING))
            export.write_weights(folder, blueprint, whole)

        progress = loop.train(
            self.optimiser,
            self.load,
            self.examples,
            held_out,
            training,
            checkpoints,
            keep,
            stage.name,
        )
        if not (folder / "model.safetensors").exists():
            raise InputError(
                f"The best epoch is gone from {folder}; delete checkpoints/ to start again."
            )
        raw, task = self._start.checkpoint.read_json("config.json"), stage.tasks[-1]
        cut, longest = self.examples.truncated(), self.examples.longest_target
        export.write_description(folder, raw, blueprint, self._pipeline, task, longest)
        epochs = len(progress.losses) // self._per_epoch
        record = {
            "name": stage.name,
            "pairs": len(self.examples),
            "truncated": cut,
            "added": self._vocabulary.added,
            "vocabulary": len(self._vocabulary),
            "epochs": epochs,
            "kept_epoch": progress.best_epoch if held_out and not training.keep_last else epochs,
            **dataclasses.asdict(progress),
        }
        for name, content in {**stage.files, RECORD: record}.items():
            write_json(folder / name, content)

    def _tensors(self) -> Tensors:
        rows = self._blueprint.config.vocab_size
        return _resized(self._start.tensors, self._vocabulary, rows, self._training.seed)

    def _tokenise(self, pairs: Sequence[Pair], lazy: bool = False) -> Examples:
        start_token = self._start.config.start_token
        return Examples(pairs, self._pipeline, self._training.max_length, start_token, lazy)


def _vocabulary(stage: Stage, start: TranslationModel) -> Vocabulary:
    vocabulary, pairs = Vocabulary(start.tokenizer.pipeline), [*stage.train, *stage.validation]
    for task in stage.tasks:
        vocabulary.add_task(task)
    if stage.validation:  # a warm-up's output is never read
        vocabulary.spell_exactly(pair.target for pair in pairs)
    vocabulary.add_characters([*(text for pair in pairs for text in pair), *stage.spelled])
    if stage.copies:
        vocabulary.borrow_rows([text for pair in pairs for text in pair])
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
