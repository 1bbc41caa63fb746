"""Small random T5 checkpoints, and transformers as the oracle."""

import collections
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from tests.helpers import ENGLISH, FRENCH, randomise_vectors

SIZES = {"vocab_size": 256, "d_model": 32, "d_ff": 48, "d_kv": 16, "num_heads": 3, "num_layers": 2}


def make_t5(folder, family="mt5", untied=True, **options):
    """Its tokenizer has common words, letters and two sentinels, and leaves rows to spare."""
    text = " ".join(ENGLISH + FRENCH)
    words = [f"▁{word}" for word, _ in collections.Counter(text.split()).most_common(150)]
    pieces = [(x, 0.0) for x in ("<pad>", "</s>", "<unk>")] + [(word, -5.0) for word in words]
    pieces += [(letter, -7.0) for letter in sorted(set(text.replace(" ", "▁")))]
    pieces += [("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)]
    transformers.T5Tokenizer(pieces, extra_ids=2).save_pretrained(folder)
    torch.manual_seed(0)
    options = SIZES | {"decoder_start_token_id": 0, "relative_attention_max_distance": 20} | options
    config = transformers.AutoConfig.for_model(family, **options)
    model = randomise_vectors(transformers.AutoModelForSeq2SeqLM.from_config(config))
    with torch.no_grad():
        if untied:
            model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.shared.weight))
            model.lm_head.weight[1] *= 3  # so that outputs end, at many lengths
    model.save_pretrained(folder)
    return folder


class T5Oracle:
    def __init__(self, name, **options):
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            name, dtype="float32", **options
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def forward(self, pairs):
        sources, targets = (
            self.tokenizer(list(texts), padding=True, return_tensors="pt")
            for texts in zip(*pairs, strict=True)
        )
        is_real = targets.attention_mask.bool()
        result = self.model(**sources, labels=targets.input_ids.masked_fill(~is_real, -100))
        return result.loss, result.logits[is_real]

    def translate(self, texts, **options):
        batch = self.tokenizer(texts, padding=True, return_tensors="pt")
        tokens = self.model.generate(**batch, **options)
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)


def assert_same_model(*runs):
    """Two runs trained alike, up to the order of sums."""
    first, second = (json.loads((run / "model/training.json").read_bytes()) for run in runs)
    assert first["truncated"] == second["truncated"]
    for key in ("losses", "validation"):
        assert first[key] == pytest.approx(second[key], abs=1e-4)
    first, second = (safetensors.numpy.load_file(run / "model/model.safetensors") for run in runs)
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-4)
