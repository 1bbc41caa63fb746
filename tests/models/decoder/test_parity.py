import json

import jax
import numpy as np
import pytest
import torch
import transformers

import langdims_jax as ld
from tests.helpers import ENGLISH, Oracle, make_checkpoint, randomise_vectors, relative_error

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 10, "sliding_window": 9}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 24}
GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
LARGE_GEMMA_4 = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "top_k_experts": 3,
}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "dtype": torch.float16}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA_3_ROPE, "rope_theta": 5e5}, "head_dim": 32}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear_rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "cohere": ("cohere", {}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", {**GEMMA, "sliding_window_pattern": 3}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "cohere2": ("cohere2", {"sliding_window": 9, "sliding_window_pattern": 2}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 3}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 24,
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
        },
    ),
    "gemma4": ("gemma4_text", GEMMA_4),
    "gemma4_experts": ("gemma4_text", GEMMA_4 | LARGE_GEMMA_4 | EXPERTS),
    "qwen3_moe": (
        "qwen3_moe",
        EXPERTS | {"num_experts_per_tok": 3, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
}
TOKENS = np.random.default_rng(0).integers(512, size=300).tolist()  # more than one CPU step
LONG = np.random.default_rng(1).integers(512, size=1000).tolist()


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_greedy_text_match_transformers(name, tmp_path):
    family, options = FAMILIES[name]
    make_checkpoint(tmp_path, family, **options)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, oracle = ld.load_model(tmp_path, dtype="float32"), Oracle(tmp_path)
    assert relative_error(ld.logits(model, TOKENS), oracle.logits(TOKENS)) < 1e-4
    expected = oracle.generate(ENGLISH[0], max_new_tokens=20)
    assert ld.generate(model, ENGLISH[0], decoding=ld.Decoding(20)) == [expected]


@pytest.mark.parametrize("name", ["gemma4", "qwen3_moe"])
def test_unlike_blocks_on_two_devices_in_one_stage_and_without_a_cache(name, tmp_path, use_sizes):
    family, options = FAMILIES[name]
    make_checkpoint(tmp_path, family, **options | {"norm_topk_prob": False})
    use_sizes(layers_per_call=4)
    model, expected = (
        ld.load_model(tmp_path, dtype="float32", mesh="1x2"),
        Oracle(tmp_path).logits(TOKENS),
    )
    assert relative_error(ld.logits(model, TOKENS), expected) < 1e-4
    dense = jax.jit(lambda decoder: decoder(TOKENS[:40]))(model.decoder)
    assert relative_error(np.asarray(dense), expected[:40]) < 1e-4
    if name == "qwen3_moe":
        experts = model.decoder.blocks[0].mlp.experts.down[...]
        assert experts.addressable_shards[0].data.shape == (4, 64, 24)


@pytest.mark.parametrize("name", ["gemma4", "ministral3"])
def test_the_text_models_of_others_that_also_see(name, tmp_path):
    family, options = FAMILIES[name]
    make_checkpoint(tmp_path, family, **options)
    text = json.loads((tmp_path / "config.json").read_text())
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 16)
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        {"gemma4": "gemma4", "ministral3": "mistral3"}[name], text_config=text, vision_config=vision
    )
    for stale in tmp_path.glob("model*"):
        stale.unlink()
    model = randomise_vectors(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(tmp_path)
    if name == "gemma4":  # as in the published files
        stored = json.loads((tmp_path / "config.json").read_text())
        del stored["text_config"]["per_layer_config"]
        stored["text_config"] |= {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
        (tmp_path / "config.json").write_text(json.dumps(stored))
    tokens = [token for token in TOKENS[:50] if token != 10]  # which stands for an image
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    found = ld.logits(ld.load_model(tmp_path, dtype="float32"), tokens)
    assert relative_error(found, expected) < 1e-4


def test_rope_settings_of_older_config_files(tmp_path):
    make_checkpoint(tmp_path, **FAMILIES["llama3"][1])
    expected = Oracle(tmp_path).logits(TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5e5, "rope_scaling": LLAMA_3_ROPE}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        relative_error(ld.logits(ld.load_model(tmp_path, dtype="float32"), TOKENS), expected) < 1e-4
    )


def test_the_text_model_of_a_gemma_3_that_also_sees(tmp_path):
    text = json.loads(
        (make_checkpoint(tmp_path, "gemma3_text", **GEMMA) / "config.json").read_text()
    )
    for key in ("rope_parameters", "layer_types", "_sliding_window_pattern", "architectures"):
        text.pop(key, None)  # as in the published files
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "image_size"), 16)
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    for stale in tmp_path.glob("model*"):
        stale.unlink()
    model = randomise_vectors(transformers.Gemma3ForConditionalGeneration(config)).eval()
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"text_config": text}))
    expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    found = ld.logits(ld.load_model(tmp_path, dtype="float32"), TOKENS)
    assert relative_error(found, expected) < 1e-4


def test_layers_count_from_the_embedding_and_none_is_normalised(tiny, oracle):
    states, expected = ld.hidden_states(tiny, LONG), oracle.states(LONG)[:-1]
    assert states.shape == expected.shape == (5, 1000, 64)
    assert max(map(relative_error, states, expected, strict=True)) < 1e-4


def test_bfloat16_stays_close(tiny_folder, oracle):
    found, expected = (
        ld.logits(ld.load_model(tiny_folder, dtype="bfloat16"), TOKENS),
        oracle.logits(TOKENS),
    )
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.05


@pytest.mark.parametrize("tokens", [[], [512], [-1], [5] * 1024])
def test_tokens_that_the_model_cannot_read_are_refused(tiny, tokens):
    with pytest.raises(ld.InputError):
        ld.logits(tiny, tokens)
