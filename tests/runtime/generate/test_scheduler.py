import dataclasses
import random

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.hardware.step_sizes import step_sizes_for
from langdims_jax.runtime import kv_cache
from langdims_jax.runtime.generate.scheduler import Request, complete
from tests.helpers import ENGLISH, make_checkpoint

# Shared prefixes, a repeat, a prefix of another, an EOS inside, and one longer than a step.
PROMPTS = [
    *(ld.fill_template("plain", sentence) for sentence in ENGLISH[:12]),
    ld.fill_template("plain", ENGLISH[0]),
    "Translate the",
    "one</s>two",
    "A",
    " ".join(ENGLISH[:14]),
]
DECODING = ld.Decoding(max_new_tokens=24, stop=["e ", "\n"], repetition_penalty=1.3)


@pytest.fixture(scope="module")
def expected(oracle):
    texts = [oracle.generate(p, max_new_tokens=24, repetition_penalty=1.3) for p in PROMPTS]
    cut = [text.split("e ")[0].split("\n")[0] for text in texts]
    assert cut != texts
    return cut


@pytest.mark.parametrize("batch_size", [1, 3, None])
def test_outputs_match_transformers_in_any_batch_and_order(tiny, expected, batch_size):
    order = random.Random(batch_size or 0).sample(range(len(PROMPTS)), len(PROMPTS))
    found = ld.generate(tiny, [PROMPTS[i] for i in order], decoding=DECODING, batch_size=batch_size)
    assert found == [expected[i] for i in order]


def test_the_accelerator_schedule_gives_the_same_outputs(tiny_folder, expected, monkeypatch):
    plan = dataclasses.replace(
        step_sizes_for(np.dtype("float32")),
        layers_per_call=4,
        lookahead=1,
        key_chunk=256,
    )
    monkeypatch.setattr(kv_cache, "step_sizes_for", lambda dtype: plan)
    model = ld.load_model(tiny_folder, dtype="float32")
    assert ld.generate(model, PROMPTS, decoding=DECODING, batch_size=4) == expected


def test_a_pool_that_barely_holds_one_sequence_still_serves_all(tiny_folder, expected, monkeypatch):
    model = ld.load_model(tiny_folder, dtype="float32")
    longest = max(map(len, model.encode(PROMPTS))) + 24
    slot_bytes = 2 * 4 * model.runner.key_bytes
    monkeypatch.setattr(kv_cache, "free_bytes", lambda mesh: 2 * slot_bytes * (longest + 2))
    assert ld.generate(model, PROMPTS, decoding=DECODING) == expected
    with pytest.raises(ld.InputError, match="does not fit in memory"):
        ld.generate(model, PROMPTS[-1], decoding=ld.Decoding(600))


@pytest.mark.parametrize("devices", [2, 4])
def test_outputs_are_the_same_on_any_number_of_devices(tmp_path, devices):
    if jax.device_count() < devices:
        pytest.skip("needs more devices")
    make_checkpoint(tmp_path, num_attention_heads=8, num_key_value_heads=4, attention_bias=True)
    one, many = (ld.load_model(tmp_path, dtype="float32", mesh=f"1x{n}") for n in (1, devices))
    weight = many.decoder.blocks[0].mlp.gate_up.weight[...]
    assert weight.addressable_shards[0].data.shape == (2 * 96 // devices, 64)
    control = ld.find_control(many, "sample", "fr", ld.Recipe(layer=2, alpha=1.0, sentences=5))
    outputs = [ld.generate(model, PROMPTS[:4], control, decoding=DECODING) for model in (one, many)]
    assert outputs[0] == outputs[1]


def test_a_shared_prefix_is_read_once_and_finished_rows_are_replaced(tiny, monkeypatch):
    steps, forward = [], tiny.runner.forward

    def spy(pool, step, edit):
        steps.append((step.layout.tiles.shape[1] == 1, int((step.layout.slots != 0).sum())))
        return forward(pool, step, edit)

    monkeypatch.setattr(tiny.runner, "forward", spy)
    prefix = list(range(10, 50))
    requests = [Request([*prefix, 100 + n, 7, 8], 30 if n == 0 else 3) for n in range(9)]
    done = list(complete(tiny, requests, ld.Decoding(), batch_size=2))
    assert sum(count for decode, count in steps if not decode) == 40 + 9 * 2
    assert sum(len(each.tokens) for each in done) == 30 + 8 * 3
    assert done[-1].request == 0
    assert sum(decode for decode, _ in steps) <= 30 + 1


def test_an_output_ends_when_the_context_is_full(tiny):
    (done,) = complete(tiny, [Request([5] * 1020, 50)], ld.Decoding())
    assert (len(done.tokens), done.ended) == (4, False)


def test_interleaved_streams_do_not_disturb_each_other(tiny, expected):
    first, second = (ld.stream(tiny, PROMPTS, decoding=DECODING, batch_size=3) for _ in range(2))
    for finished in zip(*zip(first, second, strict=True), strict=True):
        assert [text for _, text in sorted(finished)] == expected
