"""Reads a Hugging Face config.json into one description that covers every decoder family."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from langdims_jax.errors import InputError
from langdims_jax.models.decoder.families import FAMILIES, Family
from langdims_jax.models.loading.config_options import check_options, is_harmless


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position settings. The last three fields belong to the `llama3` kind."""

    theta: float
    kind: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    window: int | None
    logit_scale: float
    qk_norm: bool = False
    centred_norm: bool = False  # LayerNorm without a bias, in place of RMSNorm
    parallel_block: bool = False  # attention and MLP read the same input
    interleaved_rope: bool = False
    # As Gemma has them: GELU, norms on each sublayer's output too, and scaled embeddings.
    gemma_block: bool = False
    query_scale: float = 1.0  # beside 1 / sqrt(head_dim)
    attention_cap: float | None = None
    logit_cap: float | None = None
    windowed: tuple[bool, ...] | None = None  # which layers have the window, if only some do
    window_rope: Rope | None = None  # theirs, if it differs

    def stored_heads(self, shards: int) -> int:
        """The cache repeats key-value heads until each device has whole ones."""
        return math.lcm(self.kv_heads, shards)


_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_COMMON_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
}


def parse_config(raw: Mapping[str, Any]) -> DecoderConfig:
    """Refuses, by name, any architecture or option that the decoder does not implement."""
    if raw.get("model_type") == "gemma3":  # its text model, whose file leaves out usual sizes
        usual = {"model_type": "gemma3_text", "vocab_size": 262208, "num_attention_heads": 8}
        raw = usual | raw.get("text_config", {})
    family = _family(raw)
    defaults = {**_COMMON_DEFAULTS, **family.defaults}

    def is_implemented(key: str, value: Any) -> bool:
        if key == "use_sliding_window" and value:  # Qwen's applies from max_window_layers on
            return raw.get("max_window_layers", 28) >= raw["num_hidden_layers"]
        if key in family.fixed:
            return value is None or value in family.fixed[key]
        return key in defaults or is_harmless(key, value)

    check_options(raw, _SIZES, is_implemented)
    options = {key: raw.get(key, default) for key, default in defaults.items()}
    heads = raw["num_attention_heads"]
    head_dim = options["head_dim"] or raw["hidden_size"] // heads
    rope, window_rope = _parse_ropes(options)
    config = DecoderConfig(
        family=raw["model_type"],
        vocab_size=raw["vocab_size"],
        width=raw["hidden_size"],
        mlp_width=raw["intermediate_size"],
        layers=raw["num_hidden_layers"],
        heads=heads,
        kv_heads=options["num_key_value_heads"] or heads,
        head_dim=head_dim,
        context=options["max_position_embeddings"],
        norm_eps=options.get("rms_norm_eps") or options["layer_norm_eps"],
        rope=rope,
        tied_embeddings=options["tie_word_embeddings"],
        qkv_bias=options.get("attention_bias", False),
        out_bias=options.get("attention_bias", False),
        mlp_bias=options.get("mlp_bias", False),
        window=options.get("sliding_window") or None,
        logit_scale=options.get("logit_scale", 1.0),
        query_scale=math.sqrt(head_dim / options.get("query_pre_attn_scalar", head_dim)),
        attention_cap=options.get("attn_logit_softcapping"),
        logit_cap=options.get("final_logit_softcapping"),
        windowed=_windowed(options, raw["num_hidden_layers"]),
        window_rope=window_rope,
    )
    return dataclasses.replace(config, **family.traits)  # type: ignore[arg-type]


def _family(raw: Mapping[str, Any]) -> Family:
    model_type, architectures = raw.get("model_type"), raw.get("architectures")
    family = FAMILIES.get(str(model_type))
    # One that was saved without its head is a LlamaModel, say.
    stated = {re.sub("(text)?model$", "forcausallm", x.casefold()) for x in architectures or ()}
    if family is None or (stated and family.architecture.casefold() not in stated):
        known = ", ".join(family.architecture for family in FAMILIES.values())
        name = ", ".join(architectures or ["of this model"])
        raise InputError(
            f"The architecture {name} (model_type {model_type!r}) is not implemented. "
            f"Supported: {known}; and for sentence vectors, BERT, XLM-R, M2M100 and NLLB."
        )
    return family


def decoder_tensor_name(name: str) -> str | None:
    """Finds the text model of a Gemma 3 that also sees, and a decoder that was saved headless."""
    if "vision_tower." in name or "multi_modal_projector." in name:
        return None
    name = name.replace("language_model.", "")
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def _windowed(options: Mapping[str, Any], layers: int) -> tuple[bool, ...] | None:
    if "layer_types" not in options:
        return None
    if not (kinds := options["layer_types"]):
        return tuple(bool(n % options["sliding_window_pattern"]) for n in range(1, layers + 1))
    if len(kinds) != layers or set(kinds) - {"sliding_attention", "full_attention"}:
        raise InputError(f"config.json has layer_types that are not implemented: {kinds}")
    return tuple(kind == "sliding_attention" for kind in kinds)


def _parse_ropes(options: Mapping[str, Any]) -> tuple[Rope, Rope | None]:
    scaling, given = options["rope_scaling"], options["rope_parameters"] or {}
    if "rope_local_base_freq" not in options:
        return _parse_rope(scaling or given, options["rope_theta"]), None
    return (
        _parse_rope((given.get("full_attention") or {}) | (scaling or {}), options["rope_theta"]),
        _parse_rope(given.get("sliding_attention") or {}, options["rope_local_base_freq"]),
    )


def _parse_rope(stated: Mapping[str, Any], usual_theta: float) -> Rope:
    given = dict(stated)
    theta = given.pop("rope_theta", usual_theta)
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise InputError(f"config.json asks for rope scaling {kind!r}, which is not implemented.")
    fields = {field.name for field in dataclasses.fields(Rope)}
    if refused := [key for key in given.keys() - fields if not is_harmless(key, given[key])]:
        raise InputError(f"config.json sets rope options that are not implemented: {refused}")
    return Rope(theta, kind, **{key: given[key] for key in given.keys() & fields})
