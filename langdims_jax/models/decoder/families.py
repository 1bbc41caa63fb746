"""The decoder families: the options that each reads, and the traits that set it apart."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, Any]  # the options that it reads, with transformers' defaults
    traits: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)  # their values


_QWEN = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 32}
_GEMMA = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
# Gemma's first files have options that its code never read.
_GEMMA_FIXED = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "hidden_act": ("gelu_pytorch_tanh", "gelu"),
}
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        {
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "attention_bias": False,
            "mlp_bias": False,
        },
    ),
    "mistral": Family(
        "MistralForCausalLM",
        {
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-6,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, {"qkv_bias": True}),
    "qwen3": Family(
        "Qwen3ForCausalLM", {**_QWEN, "head_dim": 128, "attention_bias": False}, {"qk_norm": True}
    ),
    "cohere": Family(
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
    "gemma2": Family(
        "Gemma2ForCausalLM",
        {
            **_GEMMA,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "sliding_window_pattern": 2,
        },
        {"gemma_block": True},
        _GEMMA_FIXED,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            **_GEMMA,
            "max_position_embeddings": 131072,
            "final_logit_softcapping": None,
            "sliding_window_pattern": 6,
            "rope_theta": 1_000_000.0,
            "rope_local_base_freq": 10_000.0,
        },
        {"gemma_block": True, "qk_norm": True},
        _GEMMA_FIXED,
    ),
}
