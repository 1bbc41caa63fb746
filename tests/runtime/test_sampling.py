import collections

import jax
import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import langdims_jax as ld
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.sampling import Sampler
from tests.helpers import ENGLISH


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (7, 1.0), (0, 0.8), (20, 0.5), (999, 1e-6)])
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    logits = 3 * np.random.default_rng(top_k).standard_normal((16, 200), np.float32)
    expected = torch.tensor(logits)
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    expected = TopPLogitsWarper(top_p)(None, expected)
    sampler = Sampler.of(ld.Decoding(temperature=1.0, top_k=top_k, top_p=top_p))
    np.testing.assert_array_equal(jax.jit(sampler.restrict)(logits), expected)


def test_samples_follow_the_models_distribution(tiny, oracle):
    decoding = ld.Decoding(max_new_tokens=1, temperature=0.4)
    counts = collections.Counter(ld.generate(tiny, ["Hello"] * 2000, decoding=decoding))
    logits = oracle.logits(tiny.encode(["Hello"])[0])[-1]
    expected = collections.Counter()
    for token, probability in enumerate(torch.softmax(torch.tensor(logits) / 0.4, 0).tolist()):
        expected[oracle.text([token])] += probability
    assert max(abs(counts[text] / 2000 - share) for text, share in expected.items()) < 0.035


def test_a_sample_depends_on_seed_and_prompt_but_not_on_batch_or_order(tiny):
    def sample(prompts, seed, batch_size=None):
        decoding = ld.Decoding(max_new_tokens=10, temperature=1.0, top_p=0.9, seed=seed)
        return ld.generate(tiny, prompts, decoding=decoding, batch_size=batch_size)

    first = sample(ENGLISH[:6], seed=1)
    assert sample(ENGLISH[:6][::-1], seed=1, batch_size=2) == first[::-1]
    assert not set(sample(ENGLISH[:6], seed=2)) & set(first)


@pytest.mark.parametrize("stop", ["\n", "。", "the end", " "])
def test_a_stop_string_is_seen_at_the_token_that_completes_it(tiny, stop):
    text = f"猫{stop}more"
    (tokens,), stops = tiny.encode([text]), StopStrings(tiny.tokenizer, [stop])
    prefixes = [tokens[:n] for n in range(1, len(tokens) + 1)]
    complete = next(prefix for prefix in prefixes if stop in tiny.tokenizer.decode(prefix))
    assert next(filter(stops.reached, prefixes)) == complete
    assert stops.text(tokens) == "猫"
