"""A T5's checkpoint, tokenizer and weights."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool
from tokenizers import Tokenizer as Pipeline

from langdims_jax.hardware.compilation import enable_compilation_cache
from langdims_jax.models.loading.tensors import Tensors
from langdims_jax.models.loading.tokenizer import Tokenizer
from langdims_jax.models.loading.weights import fill
from langdims_jax.models.t5.config import T5Config, parse_t5_config
from langdims_jax.models.t5.network import HEAD, T5
from langdims_jax.models.t5.weights import Blueprint, t5_tensors
from langdims_jax.runtime.model import Model
from langdims_jax.runtime.translate.runner import T5Runner

_SENTINEL = re.compile(r"▁?<extra_id_\d+>")


class TranslationModel(Model):
    """T5, mT5, ByT5 or Flan-T5. Its weights are read on first use, and `t5` is its Flax module."""

    config: T5Config
    longest_input = 512  # its positions have no limit, but it was trained on no more

    def _configure(self, raw: Mapping[str, Any]) -> tuple[object, Mapping[str, int]]:
        self.config, self.tokenizer = parse_t5_config(raw), Tokenizer(self.checkpoint)
        return Blueprint(self.config, has_head=True).weights, {}

    @functools.cached_property
    def tensors(self) -> Tensors:
        return t5_tensors(self.checkpoint.tensors)

    @functools.cached_property
    def t5(self) -> T5:
        self._require_room()
        plan = Blueprint(self.config, HEAD in self.tensors.shapes)
        return plan.model(plan.by_layer(fill(plan.weights, self.tensors, self.dtype, self.mesh)))

    @functools.cached_property
    def runner(self) -> T5Runner:
        enable_compilation_cache()
        barred = barred_tokens(self.tokenizer.pipeline, self.config.vocab_size)
        barred[self.checkpoint.read_json("generation_config.json").get("suppress_tokens") or []] = 1
        return T5Runner(self.t5, barred, self.mesh, self.dtype)


def barred_tokens(pipeline: Pipeline, rows: int) -> Bool[np.ndarray, " rows"]:
    """What a translation never holds: the sentinels of pretraining, and rows without a token."""
    barred = np.ones(rows, bool)
    pieces = pipeline.get_vocab().items()
    barred[[n for piece, n in pieces if n < rows and not _SENTINEL.fullmatch(piece)]] = False
    return barred


def load_translator(
    name: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    revision: str | None = None,
    mesh: str | int | None = None,
) -> TranslationModel:
    """Loads any kind of T5 by Hub id or from a folder, such as one that `finetune` wrote."""
    model = TranslationModel(name, dtype, revision, mesh=mesh)
    _ = model.runner
    return model
