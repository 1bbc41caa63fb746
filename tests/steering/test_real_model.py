"""SmolLM2-135M-Instruct from the Hub, against transformers."""

import pytest

import langdims_jax as ld
from tests.helpers import ENGLISH, SMOL, Oracle, relative_error

PROMPTS = [ld.fill_template("plain", sentence) for sentence in ENGLISH[:3]]
DECODING = ld.Decoding(max_new_tokens=12, repetition_penalty=1.1)


@pytest.fixture(scope="module")
def pair():
    try:
        model = ld.LanguageModel(SMOL, dtype="float32")
    except ld.InputError as error:
        if "Hugging Face Hub" not in str(error):
            raise
        pytest.skip(f"needs {SMOL}: {error}")
    return model, Oracle(SMOL)


def test_logits(pair):
    model, oracle = pair
    text = "In  2027,\n\n 猫 cost 3.50 €."
    (tokens,) = model.encode([text])
    assert tokens == oracle.tokenizer(text).input_ids
    assert relative_error(ld.logits(model, tokens), oracle.logits(tokens)) < 1e-4


def test_greedy_text_unsteered_and_steered(pair):
    model, oracle = pair
    control = ld.find_control(model, "sample", "fr", ld.Recipe(layer=22, alpha=0.2, sentences=8))
    assert control["fr"].barred and len(control.model["revision"]) == 40
    expected = [
        oracle.generate(prompt, language, max_new_tokens=12, repetition_penalty=1.1)
        for language in (None, control["fr"])
        for prompt in PROMPTS
    ]
    assert expected[:3] != expected[3:]
    assert ld.generate(model, PROMPTS * 2, control, [None] * 3 + ["fr"] * 3, DECODING) == expected


def test_chat(pair):
    model, oracle = pair
    turn = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = oracle.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    (found,) = ld.generate(model, turn[0]["content"], decoding=ld.Decoding(16), chat=True)
    assert "Paris" in found and found == oracle.generate(prompt, max_new_tokens=16)
