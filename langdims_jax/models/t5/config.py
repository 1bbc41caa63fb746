"""Reads a config.json into one description of T5, mT5 and Flan-T5."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from langdims_jax.errors import InputError
from langdims_jax.models.loading.config_options import check_options, is_harmless


@dataclasses.dataclass(frozen=True)
class T5Config:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int  # of the encoder
    decoder_layers: int
    heads: int
    head_dim: int
    buckets: int
    max_distance: int
    norm_eps: float
    gated: bool  # gated GELU, in place of the first T5's ReLU
    logit_scale: float
    dropout: float
    start_token: int
    end_token: int


_SIZES = ("vocab_size", "d_model", "d_ff", "num_layers", "num_heads", "d_kv")
_DEFAULTS = {
    "num_decoder_layers": None,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "dropout_rate": 0.1,
    "decoder_start_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
}
_MLPS = {"t5": "relu", "mt5": "gated-gelu"}  # each family's default
_DERIVED = ("dense_act_fn", "is_gated_act", "scale_decoder_outputs")


def parse_t5_config(raw: Mapping[str, Any]) -> T5Config:
    """Refuses, by name, any family or option that is not implemented."""
    if (family := raw.get("model_type")) not in _MLPS:
        raise InputError(f"The model is of type {family!r}, but must be T5, mT5, ByT5 or Flan-T5.")

    def is_implemented(key: str, value: Any) -> bool:
        if key == "feed_forward_proj":
            return value in _MLPS.values()
        return key in _DEFAULTS or key in _DERIVED or is_harmless(key, value)

    check_options(raw, _SIZES, is_implemented)
    options: dict[str, Any] = {key: raw.get(key, default) for key, default in _DEFAULTS.items()}
    scaled = family == "t5" and raw.get("scale_decoder_outputs", options["tie_word_embeddings"])
    return T5Config(
        vocab_size=raw["vocab_size"],
        width=raw["d_model"],
        mlp_width=raw["d_ff"],
        layers=raw["num_layers"],
        decoder_layers=options["num_decoder_layers"] or raw["num_layers"],
        heads=raw["num_heads"],
        head_dim=raw["d_kv"],
        buckets=options["relative_attention_num_buckets"],
        max_distance=options["relative_attention_max_distance"],
        norm_eps=options["layer_norm_epsilon"],
        gated=raw.get("feed_forward_proj", _MLPS[family]) != "relu",
        logit_scale=raw["d_model"] ** -0.5 if scaled else 1.0,
        dropout=options["dropout_rate"],
        start_token=options["decoder_start_token_id"] or 0,
        end_token=options["eos_token_id"],
    )
