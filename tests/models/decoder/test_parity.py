import json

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
