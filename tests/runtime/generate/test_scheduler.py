import random

import jax
import numpy as np
import psutil
import pytest

import langdims_jax as ld
from langdims_jax.runtime import model_runner
from langdims_jax.runtime.generate import scheduler
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.steps import NO_SEAT
from tests.helpers import ENGLISH, Oracle, make_checkpoint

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
def test_outputs_match_transformers_in_any_batch_and_order(
    tiny_folder, expected, use_sizes, batch_size
):
    use_sizes("cpu")
    tiny = ld.load_model(tiny_folder, dtype="float32", mesh=1)
    order = random.Random(batch_size or 0).sample(range(len(PROMPTS)), len(PROMPTS))
    found = ld.generate(tiny, [PROMPTS[i] for i in order], decoding=DECODING, batch_size=batch_size)
    assert found == [expected[i] for i in order]


@pytest.mark.parametrize(("batch_size", "bursts"), [(None, False), (4, True)])
def test_the_accelerators_step_sizes_give_the_same_outputs(
    tiny_folder, expected, use_sizes, monkeypatch, batch_size, bursts
):
    use_sizes("gpu", layers_per_call=3, compiles_ahead=False)
    monkeypatch.setattr(scheduler, "_STEPS_WORTH_BURSTS", 0 if bursts else 10**9)
    model, counts = ld.load_model(tiny_folder, dtype="float32", mesh=1), set()
    run = model.runner.run
    monkeypatch.setattr(model.runner, "run", lambda *x: counts.add(len(x[1])) or run(*x))
    assert ld.generate(model, PROMPTS, decoding=DECODING, batch_size=batch_size) == expected
    assert counts == ({1, 4} if bursts else {1})


def test_all_shapes_are_compiled_before_the_first_step(
    tiny_folder, expected, use_sizes, monkeypatch
):
    use_sizes("gpu", decode=(4, 8), prefill=(32, 64))
    model = ld.LanguageModel(tiny_folder, "float32", mesh=1)
    run, events = model.runner.run, []
    monkeypatch.setattr(model.runner, "run", lambda *x: events.append("step") or run(*x))

    def listen(event, *_, **__):
        events.extend(["compile"] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    assert ld.generate(model, PROMPTS, decoding=DECODING) == expected
    jax.monitoring.unregister_event_duration_listener(listen)
    assert events.count("compile") >= 12 and "compile" not in events[events.index("step") :]


def test_a_cache_that_barely_holds_one_sequence_still_serves_all(
    tiny_folder, expected, limit_cache
):
    model = ld.load_model(tiny_folder, dtype="float32")
    limit_cache(model, max(map(len, model.encode(PROMPTS))) + 24 + 2)
    assert ld.generate(model, PROMPTS, decoding=DECODING) == expected
    with pytest.raises(ld.InputError, match="does not fit in memory"):
        ld.generate(model, PROMPTS[-1], decoding=ld.Decoding(600))


@pytest.mark.parametrize("sizes", [{}, {"page": 16, "lookahead": 1}])
def test_preempted_rows_go_on_as_they_would_have(
    tiny, tiny_folder, control, use_sizes, limit_cache, sizes
):
    decoding = ld.Decoding(90, repetition_penalty=1.2, temperature=0.8)
    job = ENGLISH[:8], control, [ld.Steering("fr", positions="output"), "ja"] * 4, decoding
    expected = ld.generate(tiny, *job)
    use_sizes(**sizes)
    preempted = limit_cache(model := ld.load_model(tiny_folder, dtype="float32", mesh=1), 330)
    assert ld.generate(model, *job) == expected and len(preempted) > 1


@pytest.mark.parametrize(("family", "page"), [("mistral", 1), ("gemma3_text", 4)])
def test_a_window_frees_its_pages(tmp_path, use_sizes, family, page):
    options = {"sliding_window_pattern": 2} if "gemma" in family else {}
    oracle = Oracle(make_checkpoint(tmp_path, family, sliding_window=10, head_dim=16, **options))
    prompts = [" ".join(ENGLISH[:8]), " ".join(ENGLISH[:3]), ENGLISH[0]]
    expected = [oracle.generate(x, max_new_tokens=50, repetition_penalty=1.3) for x in prompts]
    use_sizes(page=page, prefill=(32,), decode=(4,))
    model = ld.load_model(tmp_path, dtype="float32", mesh=1)
    job = scheduler.TextScheduler(
        model.runner,
        [Request(tokens, 50) for tokens in model.encode(prompts)],
        ld.Decoding(repetition_penalty=1.3),
        StopStrings(model.tokenizer, []),
        None,
        4,
    )
    assert [done.text for done in sorted(job.run())] == expected
    whole, windowed = (pool._touched * page for pool in job.pools)
    assert windowed < 100 and whole > 300


def test_bfloat16_decoding_follows_its_own_logits(tiny_folder, use_sizes):
    use_sizes(page=16, lookahead=1)
    model = ld.load_model(tiny_folder, dtype="bfloat16", mesh=1)
    requests = [Request(tokens, 12) for tokens in model.encode(PROMPTS[:6])]
    for done in complete(model, requests, ld.Decoding()):
        prompt = requests[done.request].prompt
        logits = np.asarray(model.decoder(np.array([*prompt, *done.tokens, *[0] * 128][:128])))
        own = logits[len(prompt) - 1 :][: len(done.tokens)]
        assert (own.max(1) - own[range(len(own)), done.tokens]).max() < 0.1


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

    def spy(cache, step, *rest):
        rows = int((step.parts.seats != NO_SEAT).sum())
        steps.append((rows, int(step.parts.firsts[-1]) - rows))
        return forward(cache, step, *rest)

    monkeypatch.setattr(tiny.runner, "forward", spy)
    prefix = list(range(10, 50))
    requests = [Request([*prefix, 100 + n, 7, 8], 40 if n == 0 else 3) for n in range(9)]
    done = list(complete(tiny, requests, ld.Decoding(), batch_size=2))
    assert sum(read for _, read in steps) == 40 + 9 * 2
    assert sum(len(each.tokens) for each in done) == 40 + 8 * 3
    assert done[-1].request == 0
    assert sum(rows > 0 for rows, _ in steps) == 40
    assert sum(rows > 0 and read > 0 for rows, read in steps) == 7  # a step does both


def test_an_output_ends_when_the_context_is_full(tiny):
    (done,) = complete(tiny, [Request([5] * 1020, 50)], ld.Decoding())
    assert (len(done.tokens), done.ended) == (4, False)


def test_interleaved_streams_do_not_disturb_each_other(tiny, expected):
    first, second = (ld.stream(tiny, PROMPTS, decoding=DECODING, batch_size=3) for _ in range(2))
    for finished in zip(*zip(first, second, strict=True), strict=True):
        assert [text for _, text in sorted(finished)] == expected


def test_padding_the_heads_of_the_cache_changes_nothing(tiny_folder, expected, monkeypatch):
    monkeypatch.setattr(model_runner, "cached_heads", lambda config, shards, _: 3 * shards)
    model = ld.load_model(tiny_folder, dtype="float32", mesh="1x2")
    assert ld.generate(model, PROMPTS[:2], decoding=DECODING) == expected[:2]


def test_the_cache_takes_memory_only_as_it_is_written(tiny_folder):
    runner = ld.load_model(tiny_folder, dtype="float32", mesh=1).runner
    before = psutil.Process().memory_info().rss
    cache = jax.block_until_ready(runner.borrow_cache([500] * 2000).layers)
    size = sum(layer.nbytes for layer in cache)
    assert size > 5e8 and psutil.Process().memory_info().rss - before < size / 4
