"""Reads a Hugging Face config.json into one description that covers every decoder family."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langdims_jax.errors import InputError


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


@dataclasses.dataclass(frozen=True)
class _Family:
    architecture: str
    defaults: Mapping[str, Any]  # the options that it reads, with transformers' defaults
    traits: Mapping[str, bool] = dataclasses.field(default_factory=dict)


_QWEN = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 32}
_FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM",
        {
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "attention_bias": False,
            "mlp_bias": False,
        },
    ),
    "mistral": _Family(
        "MistralForCausalLM",
        {
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-6,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
    ),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN, {"qkv_bias": True}),
    "qwen3": _Family(
        "Qwen3ForCausalLM", {**_QWEN, "head_dim": 128, "attention_bias": False}, {"qk_norm": True}
    ),
    "cohere": _Family(
        "CohereForCausalLM",
        {
            "max_position_embeddings": 8192,
            "layer_norm_eps": 1e-5,
            "rope_theta": 500_000.0,
            "attention_bias": False,
            "logit_scale": 0.0625,
            "tie_word_embeddings": True,
        },
        {"centred_norm": True, "parallel_block": True, "interleaved_rope": True},
    ),
}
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
# Options that are implemented for one value only.
_FIXED = {"hidden_act": "silu", "partial_rotary_factor": 1.0, "is_causal": True}
# Options with no effect on inference. Qwen's window counts only under use_sliding_window.
_INERT = (  # noqa: SIM905
    "_* *_token_id *_version *dropout* architectures model_type dtype torch_dtype use_cache "
    "initializer_range pretraining_tp is_llama_config transformers.js_config unsloth* "
    "max_length max_sequence_length model_max_length seq_length max_window_layers sliding_window "
    "gradient_checkpointing return_dict id2label label2id task_specific_params tokenizer_class "
    "attn_implementation output_* do_sample temperature top_k top_p"
).split()


def parse_config(raw: Mapping[str, Any]) -> DecoderConfig:
    """Refuses, by name, any architecture or option that the decoder does not implement."""
    family = _family(raw)
    defaults = {**_COMMON_DEFAULTS, **family.defaults}
    check_options(raw, _SIZES, lambda key, value: key in defaults or is_harmless(key, value))
    options = {key: raw.get(key, default) for key, default in defaults.items()}
    heads = raw["num_attention_heads"]
    config = DecoderConfig(
        family=raw["model_type"],
        vocab_size=raw["vocab_size"],
        width=raw["hidden_size"],
        mlp_width=raw["intermediate_size"],
        layers=raw["num_hidden_layers"],
        heads=heads,
        kv_heads=options["num_key_value_heads"] or heads,
        head_dim=options["head_dim"] or raw["hidden_size"] // heads,
        context=options["max_position_embeddings"],
        norm_eps=options.get("rms_norm_eps") or options["layer_norm_eps"],
        rope=_parse_rope(options),
        tied_embeddings=options["tie_word_embeddings"],
        qkv_bias=options.get("attention_bias", False),
        out_bias=options.get("attention_bias", False),
        mlp_bias=options.get("mlp_bias", False),
        window=options.get("sliding_window"),
        logit_scale=options.get("logit_scale", 1.0),
    )
    return dataclasses.replace(config, **family.traits)  # type: ignore[arg-type]


def check_options(
    raw: Mapping[str, Any], sizes: Sequence[str], is_implemented: Callable[[str, Any], bool]
) -> None:
    if missing := [key for key in sizes if not isinstance(raw.get(key), int)]:
        raise InputError(f"config.json lacks {', '.join(missing)}.")
    if refused := [
        f"{key}={value!r}"
        for key, value in raw.items()
        if key not in sizes and not is_implemented(key, value)
    ]:
        raise InputError(f"config.json sets options that are not implemented: {'; '.join(refused)}")


def _family(raw: Mapping[str, Any]) -> _Family:
    model_type, architectures = raw.get("model_type"), raw.get("architectures")
    family = _FAMILIES.get(str(model_type))
    if family is None or (architectures and family.architecture not in architectures):
        known = ", ".join(family.architecture for family in _FAMILIES.values())
        name = ", ".join(architectures or ["of this model"])
        raise InputError(
            f"The architecture {name} (model_type {model_type!r}) is not implemented. "
            f"Supported: {known}; and for sentence vectors, BERT, XLM-R, M2M100 and NLLB."
        )
    return family


def is_harmless(key: str, value: Any) -> bool:
    if key in _FIXED:
        return value == _FIXED[key]
    if key == "layer_types":
        return set(value or ()) <= {"full_attention"}
    return not value or any(fnmatch.fnmatchcase(key, pattern) for pattern in _INERT)


def _parse_rope(options: Mapping[str, Any]) -> Rope:
    given = dict(options["rope_scaling"] or options["rope_parameters"] or {})
    theta = given.pop("rope_theta", options["rope_theta"])
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise InputError(f"config.json asks for rope scaling {kind!r}, which is not implemented.")
    fields = {field.name for field in dataclasses.fields(Rope)}
    if refused := [key for key in given.keys() - fields if not is_harmless(key, given[key])]:
        raise InputError(f"config.json sets rope options that are not implemented: {refused}")
    return Rope(theta, kind, **{key: given[key] for key in given.keys() & fields})
