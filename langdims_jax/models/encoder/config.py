"""Reads a config.json into one description of BERT, XLM-R and the M2M100 / NLLB encoder."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from langdims_jax.models.loading.config_options import check_options, is_harmless


class BlockNames(NamedTuple):
    """Where a block's layers stand in a checkpoint."""

    block: str
    qkv: tuple[str, str, str]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    family: str
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    context: int  # the longest sentence, with its special tokens
    first_position: int
    token_types: int
    norm_eps: float
    activation: str
    embedding_scale: float

    @property
    def translates(self) -> bool:
        """M2M100 has language tags, sinusoidal positions, and its norms before the sublayers."""
        return self.family == "m2m_100"

    @property
    def names(self) -> BlockNames:
        return _M2M100_NAMES if self.translates else _BERT_NAMES


_BERT_NAMES = BlockNames(
    "encoder.layer",
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_M2M100_NAMES = BlockNames(
    "encoder.layers",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    "self_attn_layer_norm",
    "fc1",
    "fc2",
    "final_layer_norm",
)
_BERT_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_M2M100_SIZES = ("d_model", "encoder_ffn_dim", "encoder_layers", "encoder_attention_heads")
_BERT = {
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "hidden_act": "gelu",
}
_M2M100 = {"max_position_embeddings": 1024, "activation_function": "relu", "scale_embedding": True}
ENCODER_FAMILIES = ("bert", "roberta", "xlm-roberta", "m2m_100")
_CHOICES = {
    **dict.fromkeys(("hidden_act", "activation_function"), ("gelu", "gelu_new", "relu")),
    "position_embedding_type": ("absolute",),
}


def parse_encoder_config(raw: Mapping[str, Any]) -> EncoderConfig:
    """Refuses, by name, any option that the encoder does not implement."""
    family = raw["model_type"]
    sizes, defaults = (_M2M100_SIZES, _M2M100) if family == "m2m_100" else (_BERT_SIZES, _BERT)

    def is_implemented(key: str, value: Any) -> bool:
        if key in _CHOICES:
            return value in _CHOICES[key]
        return key in defaults or is_harmless(key, value)

    check_options(raw, ("vocab_size", *sizes), is_implemented)
    options: dict[str, Any] = {key: raw.get(key, default) for key, default in defaults.items()}
    width, mlp_width, layers, heads = (raw[key] for key in sizes)
    # Models from fairseq count positions from just past the padding token's id.
    first_position = 0 if family == "bert" else raw.get("pad_token_id", 1) + 1
    return EncoderConfig(
        family=family,
        vocab_size=raw["vocab_size"],
        width=width,
        mlp_width=mlp_width,
        layers=layers,
        heads=heads,
        context=options["max_position_embeddings"] - (family != "m2m_100") * first_position,
        first_position=first_position,
        token_types=options.get("type_vocab_size", 0),
        norm_eps=options.get("layer_norm_eps", 1e-5),
        activation=options.get("hidden_act") or options["activation_function"],
        embedding_scale=width**0.5 if options.get("scale_embedding") else 1.0,
    )


def encoder_tensor_name(stored: str) -> str | None:
    """A tensor's name in the bare encoder; None for those of heads, decoders and buffers."""
    name = re.sub(r"^(bert|roberta|model)\.", "", stored)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    if name in ("shared.weight", "encoder.embed_tokens.weight"):  # tied, so either may be stored
        return "embeddings.word_embeddings.weight"
    is_buffer = name.endswith(("_ids", "embed_positions.weights"))
    return name if name.startswith(("embeddings.", "encoder.")) and not is_buffer else None
