import numpy as np
import pytest
import transformers

import langdims_jax as ld
from tests.t5s import T5Oracle, make_t5

TEXTS = ["雨が降る。", "Ça  va ? <0x41> <b>", "ʔuchinaa 😀", "a"]


@pytest.fixture(scope="module")
def byt5(tmp_path_factory):
    options = {"vocab_size": 384, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"}
    folder = make_t5(tmp_path_factory.mktemp("byt5"), "t5", tie_word_embeddings=False, **options)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return folder


def test_tokens_logits_and_beams_are_those_of_transformers(byt5):
    model, oracle = ld.load_translator(byt5, dtype="float32"), T5Oracle(byt5)
    assert model.tokenizer.encode(TEXTS) == oracle.tokenizer(TEXTS).input_ids
    assert [model.tokenizer.decode(x) for x in model.tokenizer.encode(TEXTS)] == TEXTS
    source, target = model.tokenizer.encode(TEXTS[:2])
    expected = oracle.forward([TEXTS[:2]])[1].detach()
    np.testing.assert_allclose(model.t5(source, [0, *target[:-1]]), expected, atol=1e-4)
    search = {"num_beams": 2, "max_new_tokens": 12}
    expected = oracle.translate(TEXTS, suppress_tokens=list(range(259, 384)), **search)
    # Random bytes are not UTF-8. transformers drops the broken ones, and langdims marks them.
    assert [x.replace("\ufffd", "") for x in ld.translate(model, TEXTS, **search)] == expected


def test_it_is_fine_tuned_without_new_characters(byt5, tmp_path):
    model, materials = (
        ld.TranslationModel(byt5, "float32"),
        ld.Materials("sample", "en", "ja", pairs=20),
    )
    metrics = ld.finetune_model(
        model, materials, tmp_path, ld.Training(max_epochs=1, max_length=8), mesh=1
    )
    assert metrics["stages"][0]["added"] == {"tasks": ["<en2ja>"], "characters": [], "words": []}
    tokens = T5Oracle(tmp_path / "model").tokenizer(f"<en2ja>{TEXTS[0]}").input_ids
    assert tokens == [384, *(byte + 3 for byte in TEXTS[0].encode()), 1]
