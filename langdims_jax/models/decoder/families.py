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
_COHERE = {
    "max_position_embeddings": 8192,
    "layer_norm_eps": 1e-5,
    "attention_bias": False,
    "logit_scale": 0.0625,
    "tie_word_embeddings": True,
}
_COHERE_TRAITS = {"centred_norm": True, "parallel_block": True, "interleaved_rope": True}
_NO_WINDOW = {"use_sliding_window": (False,)}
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
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {
            **_QWEN,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "num_experts": 128,
            "num_local_experts": None,  # its name in newer files
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        {"qk_norm": True},
        _NO_WINDOW,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {
            **_QWEN,
            "num_key_value_heads": 4,
            "rope_theta": 2_000_000.0,
            "tie_word_embeddings": True,
            "attention_bias": False,
            "mlp_bias": False,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
        },
        fixed=_NO_WINDOW,
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        {
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "sliding_window": None,
            "rope_parameters": {
                "type": "yarn",
                "rope_theta": 1_000_000.0,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "attention_factor": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "cohere": Family("CohereForCausalLM", {**_COHERE, "rope_theta": 500_000.0}, _COHERE_TRAITS),
    "cohere2": Family(
        "Cohere2ForCausalLM",
        {**_COHERE, "sliding_window": 4096, "sliding_window_pattern": 4, "layer_types": None},
        _COHERE_TRAITS,
        {  # the published files describe the architecture with options that no code reads
            "order_of_interleaved_layers": ("local_attn_first",),
            "position_embedding_type": ("rope_gptj",),
            "rotary_pct": (1.0,),
            "use_gated_activation": (True,),
            "use_parallel_block": (True,),
        },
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
        {"gemma_block": True, "offset_norm": True},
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
        {"gemma_block": True, "offset_norm": True, "qk_norm": True},
        _GEMMA_FIXED,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        {
            **_GEMMA,
            "max_position_embeddings": 131072,
            "final_logit_softcapping": None,
            "sliding_window": 512,
            "sliding_window_pattern": 6,
            "rope_theta": 1_000_000.0,
            "rope_local_base_freq": 10_000.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            },
            "global_head_dim": 512,
            "num_global_key_value_heads": None,
            "per_layer_config": None,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "enable_moe_block": False,
            "num_experts": None,
            "top_k_experts": None,
            "moe_intermediate_size": None,
            "expert_intermediate_size": None,  # which no code reads
        },
        {"gemma_block": True, "qk_norm": True, "value_norm": True, "scaled_block": True},
        {**_GEMMA_FIXED, "use_bidirectional_attention": ("vision",)},
    ),
}
# Models that also see, with the usual options that their files leave out of `text_config`.
TEXT_MODELS: dict[str, dict[str, Any]] = {
    "gemma3": {"model_type": "gemma3_text", "vocab_size": 262208, "num_attention_heads": 8},
    "gemma4": {"model_type": "gemma4_text"},
    "mistral3": {"model_type": "mistral"},
}
