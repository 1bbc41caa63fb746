"""An encoder's checkpoint, tokenizer, weights and compiled programs."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import Array, Int

from langdims_jax.errors import InputError
from langdims_jax.hardware import devices as hardware
from langdims_jax.hardware.compilation import compile_module, enable_compilation_cache, into_stages
from langdims_jax.hardware.step_sizes import StepSizes, step_sizes_for
from langdims_jax.models.encoder.config import (
    ENCODER_FAMILIES,
    EncoderConfig,
    encoder_tensor_name,
    parse_encoder_config,
)
from langdims_jax.models.encoder.network import Embeddings, Encoder, EncoderBlock
from langdims_jax.models.loading.checkpoint import Checkpoint
from langdims_jax.models.loading.language_tags import TaggedTokenizer
from langdims_jax.models.loading.tokenizer import Tokenizer
from langdims_jax.models.loading.weights import fill
from langdims_jax.models.sites import Hidden
from langdims_jax.runtime.model import LanguageModel, Model
from langdims_jax.runtime.packed_batch import PackedBatch


class EncoderModel(Model):
    """BERT, XLM-R, or the encoder of M2M100 or NLLB."""

    config: EncoderConfig
    tokenizer: Tokenizer | TaggedTokenizer

    def _configure(self, raw: Mapping[str, Any]) -> tuple[object, Mapping[str, int]]:
        if raw.get("model_type") not in ENCODER_FAMILIES:
            raise InputError(f"{self.checkpoint.name} is not one of {', '.join(ENCODER_FAMILIES)}.")
        self.config = config = parse_encoder_config(raw)
        self.longest_input = config.context
        self.tokenizer = (
            TaggedTokenizer(self.checkpoint.folder)
            if config.translates
            else Tokenizer(self.checkpoint)
        )
        return Encoder(config), {"heads": config.heads, "MLP units": config.mlp_width}

    @functools.cached_property
    def sizes(self) -> StepSizes:
        return step_sizes_for(self.dtype)

    def tokens_of(self, text: str, lang: str | None) -> Sequence[int]:
        return self.tokenizer.encode_sentences([text], lang).tokens.tolist()

    @functools.cached_property
    def encoder(self) -> Encoder:
        self._require_room()
        tensors = self.checkpoint.tensors.renamed(encoder_tensor_name)
        return fill(Encoder(self.config, self.mesh.size), tensors, self.dtype, self.mesh)

    @functools.cached_property
    def forward(self) -> Callable[[PackedBatch], list[Hidden]]:
        """From a step of packed rows to its states at every layer."""
        enable_compilation_cache()
        jit = functools.partial(compile_module, compiler_options=self.sizes.compiler_options)
        stages = into_stages(list(self.encoder.blocks), self.sizes)
        embed = jit(_embed, self.encoder.embeddings, self.everywhere)
        run_stage = jit(_stage, stages[0], self.everywhere)
        tables, *weights = map(jax.tree.leaves, (self.encoder.embeddings, *stages))

        def forward(rows: PackedBatch) -> list[Hidden]:
            owners = hardware.put(rows.owners, self.everywhere)
            states = [embed(tables, rows.tokens.ravel(), rows.positions.ravel())]
            for stage in weights:
                states += run_stage(stage, states[-1], owners)
            return states

        return forward


def _embed(
    embeddings: Embeddings, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]
) -> Hidden:
    return embeddings(tokens, positions)


def _stage(
    blocks: list[EncoderBlock], hidden: Hidden, owners: Int[Array, "rows length"]
) -> list[Hidden]:
    return [hidden := block(hidden, owners) for block in blocks]


AnyModel = EncoderModel | LanguageModel


def open_any_model(
    name: str | os.PathLike[str],
    dtype: str | None = None,
    revision: str | None = None,
    mesh: str | int | None = None,
) -> AnyModel:
    """An encoder or a decoder, as the checkpoint says. The weights are not read yet."""
    checkpoint = Checkpoint(name, revision)
    is_encoder = checkpoint.read_json("config.json").get("model_type") in ENCODER_FAMILIES
    return (EncoderModel if is_encoder else LanguageModel)(
        name, dtype, checkpoint.revision, mesh=mesh
    )


def load_encoder(
    name: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    revision: str | None = None,
    mesh: str | int | None = None,
) -> EncoderModel:
    """Loads BERT, XLM-R, or the encoder of M2M100 or NLLB. The arguments are `load_model`'s."""
    model = EncoderModel(name, dtype, revision, mesh=mesh)
    _ = model.forward
    return model
