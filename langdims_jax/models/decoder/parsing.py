"""Reads a decoder's Hugging Face config.json."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from langdims_jax.errors import InputError
from langdims_jax.models.decoder.config import DecoderConfig, Rope, Routing
from langdims_jax.models.decoder.families import FAMILIES, TEXT_MODELS, Family
from langdims_jax.models.loading.config_options import check_options, is_harmless

type Options = Mapping[str, Any]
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
_STRETCH = ("factor", "original_max_position_embeddings")
_ROPE_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor", "partial_rotary_factor"),
    "llama3": (*_STRETCH, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_STRETCH, "beta_fast", "beta_slow", "truncate", "attention_factor"),
}
_QUERY_GROWTH = "llama_4_scaling_beta"


def parse_config(raw: Options) -> DecoderConfig:
    """Refuses, by name, any architecture or option that the decoder does not implement."""
    family = _family(raw := _text_model(raw))
    defaults = {**_COMMON_DEFAULTS, **family.defaults}

    def is_implemented(key: str, value: Any) -> bool:
        if key in family.fixed:
            return value is None or value in family.fixed[key]
        if key == "use_sliding_window" and value:  # Qwen's applies from max_window_layers on
            return raw.get("max_window_layers", 28) >= raw["num_hidden_layers"]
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
    own = _OWN_TRAITS[config.family](config, options) if config.family in _OWN_TRAITS else {}
    return dataclasses.replace(config, **family.traits, **own)  # type: ignore[arg-type]


def _family(raw: Options) -> Family:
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


def _text_model(raw: Options) -> Options:
    """Of a model that also sees or hears."""
    if (usual := TEXT_MODELS.get(str(raw.get("model_type")))) is None:
        return raw
    outer = ("quantization_config", "tie_word_embeddings")
    return {**usual, **raw.get("text_config", {}), **{x: raw[x] for x in outer if raw.get(x)}}


def _windowed(options: Options, layers: int) -> tuple[bool, ...] | None:
    if "layer_types" not in options:
        return None
    if not (kinds := options["layer_types"]):
        return _all_but_every(options["sliding_window_pattern"], layers)
    if len(kinds) != layers or set(kinds) - {"sliding_attention", "full_attention"}:
        raise InputError(f"config.json has layer_types that are not implemented: {kinds}")
    return tuple(kind == "sliding_attention" for kind in kinds)


def _all_but_every(interval: int, layers: int) -> tuple[bool, ...]:
    return tuple(bool(n % interval) for n in range(1, layers + 1))


def _parse_ropes(options: Options) -> tuple[Rope, Rope | None]:
    scaling, given = options["rope_scaling"], options["rope_parameters"] or {}
    if "rope_local_base_freq" not in options:
        return _parse_rope(scaling or given, options["rope_theta"], options), None
    far, near = (given.get(kind) or {} for kind in ("full_attention", "sliding_attention"))
    return (
        _parse_rope(far | (scaling or {}), options["rope_theta"], options),
        _parse_rope(near, options["rope_local_base_freq"], options),
    )


def _parse_rope(stated: Options, usual_theta: float, options: Options) -> Rope:
    given = {key: value for key, value in stated.items() if value is not None}
    theta = given.pop("rope_theta", usual_theta)
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in _ROPE_OPTIONS:
        raise InputError(f"config.json asks for rope scaling {kind!r}, which is not implemented.")
    if kind == "yarn":
        context = options["max_position_embeddings"]
        original = given.setdefault("original_max_position_embeddings", context)
        growth = 0.1 * math.log(max(given.setdefault("factor", context / original), 1))
        above, below = given.pop("mscale", 0), given.pop("mscale_all_dim", 0)
        above, below = (above, below) if above and below else (1, 0)
        given.setdefault("attention_factor", (1 + above * growth) / (1 + below * growth))
    read = {key: given.pop(key) for key in _ROPE_OPTIONS[kind] if key in given}
    given.pop(_QUERY_GROWTH, None)  # only Ministral reads it
    if refused := [key for key in given if not is_harmless(key, given[key])]:
        raise InputError(f"config.json sets rope options that are not implemented: {refused}")
    return Rope(theta, kind, **read)


def _cohere2(config: DecoderConfig, options: Options) -> dict[str, Any]:
    return {"rotated": tuple(map(config.is_windowed, range(config.layers)))}


def _smollm3(config: DecoderConfig, options: Options) -> dict[str, Any]:
    usual = _all_but_every(options["no_rope_layer_interval"], config.layers)
    rotated = tuple(map(bool, options["no_rope_layers"] or usual))
    if len(rotated) < config.layers:
        raise InputError("config.json has fewer no_rope_layers than layers.")
    return {"rotated": rotated}


def _ministral3(config: DecoderConfig, options: Options) -> dict[str, Any]:
    stated = options["rope_scaling"] or options["rope_parameters"] or {}
    return {"query_growth": stated.get(_QUERY_GROWTH) or 0.0}


def _qwen3_moe(config: DecoderConfig, options: Options) -> dict[str, Any]:
    count = options["num_local_experts"] or options["num_experts"]
    rest = ("num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")
    dense = [
        n in (options["mlp_only_layers"] or ()) or (n + 1) % options["decoder_sparse_step"] > 0
        for n in range(config.layers)
    ]
    variants = tuple((("routing", None),) * each for each in dense) * any(dense)
    return {"routing": Routing(count, *(options[key] for key in rest)), "variants": variants}


def _gemma4(config: DecoderConfig, options: Options) -> dict[str, Any]:
    windowed, keyless = (*(config.windowed or ())[:-1], False), options["num_kv_shared_layers"]
    if set(windowed[: config.layers - keyless]) != set(windowed):
        raise InputError(f"num_kv_shared_layers={keyless} leaves some layers no keys to read.")
    if options["hidden_size_per_layer_input"] and options["vocab_size_per_layer_input"] != (
        config.vocab_size
    ):
        raise InputError("A vocab_size_per_layer_input other than vocab_size is not implemented.")
    tied, stated = options["attention_k_eq_v"], options["per_layer_config"]
    if stated is None:
        far = {"head_dim": options["global_head_dim"]}
        far["num_key_value_heads"] = tied and options["num_global_key_value_heads"]
        stated = {n: far for n in range(config.layers) if not windowed[n]}
    stated = {int(n): own for n, own in stated.items()}

    def variant(n: int) -> tuple[tuple[str, Any], ...]:
        own, has_keys = dict(stated.get(n, {})), n < config.layers - keyless
        head_dim = own.pop("head_dim", config.head_dim)
        fields = {
            "head_dim": head_dim,
            "query_scale": math.sqrt(head_dim),
            "kv_heads": own.pop("num_key_value_heads", None) or config.kv_heads,
            "mlp_width": config.mlp_width * (1 + (options["use_double_wide_mlp"] and not has_keys)),
            "has_keys": has_keys,
            "near": windowed[n],
            "values_are_keys": tied and not windowed[n],
        }
        if own:
            raise InputError(f"per_layer_config sets options that are not implemented: {own}")
        return tuple(fields.items())

    experts, chosen, width = (
        options[key] for key in ("num_experts", "top_k_experts", "moe_intermediate_size")
    )
    return {
        "windowed": windowed,
        "keyless_layers": keyless,
        "layer_input_width": options["hidden_size_per_layer_input"] or 0,
        "routing": Routing(experts, chosen, width, True) if options["enable_moe_block"] else None,
        "variants": tuple(map(variant, range(config.layers))),
    }


# The traits that follow from options which only one family has.
_OWN_TRAITS = {
    "cohere2": _cohere2,
    "smollm3": _smollm3,
    "ministral3": _ministral3,
    "qwen3_moe": _qwen3_moe,
    "gemma4_text": _gemma4,
}
