"""The guard in the engine, against the same rules applied token by token to transformers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import langdims_jax as ld
from langdims_jax.runtime.generate import scheduler
from langdims_jax.runtime.generate.guard import DRIFTED, Guard, Marks
from langdims_jax.runtime.generate.verbatim import Mode, after, token_tables
from langdims_jax.runtime.sampling import Sampler
from tests.helpers import ENGLISH, Oracle, hooked, make_checkpoint

LIMIT = 24


@pytest.mark.parametrize(
    "text",
    [
        "Use «`x = 1»` here: it works.",
        "Look:\n«```py\nprint(`a`)\n``»` and so on",
        'It is «{"a": [1, {"b": 2}]»} or «[ "x", 1»], not «[»1].',
        "See https:/«/a.org/b?c=1» and (http:/«/x.y») a/b",
        "A stray «` tick»\nends with its line",
    ],
)
def test_the_automaton_is_verbatim_after_just_these_characters(text):
    mode, expected = Mode.PROSE, False
    for letter in text:
        if letter in "«»":
            expected = letter == "«"
        else:
            assert ((mode := after(mode, letter)) >= Mode.URL) == expected, letter


def test_the_table_follows_the_automaton(tiny):
    tables, rng = token_tables(tiny.tokenizer, 512), np.random.default_rng(0)
    for _ in range(50):
        text = "".join(rng.choice([*'`{}[]":/ \n', " the", "```", "://", "é"], 30))
        tokens = tiny.tokenizer.encode_whole([text], marked=False)[0]
        found = functools.reduce(lambda mode, token: tables.modes[mode, token], tokens, 0)
        assert found == functools.reduce(after, text, 0)


def test_a_name_or_number_from_the_prompt_pauses_until_its_end(tiny):
    guard = Guard(token_tables(tiny.tokenizer, 512), np.zeros((1, 512), np.int8))
    prompt, output = tiny.tokenizer.encode_whole(["met Zqx in 1987 ok", " a Zqx de 1987"], False)
    marks, paused = np.array([Marks(protects=1)]), []
    for n, token in enumerate(output):
        marks = guard.advance(marks, np.array([token]), np.array([prompt + output[:n]]))
        paused.append(bool(Marks(*marks[0]).paused))
    unsteered = [x for x, was in zip(output[1:], paused, strict=False) if was]
    assert tiny.tokenizer.decode(unsteered) == "qx987" and not paused[-1]


def expected_output(oracle, model, prompt, language, on_drift):
    """Returns the tokens, and from where on a drift was steered."""
    tables = token_tables(model.tokenizer, 512)
    advance = jax.jit(Guard(tables, jnp.stack([0 * language.evidence, language.evidence])).advance)
    tokens = oracle.tokenizer(prompt).input_ids
    start, marks = len(tokens), Marks(1, int(on_drift), int(on_drift))
    edited, since = ([] if on_drift else list(range(1, start))), None

    def overwrite(states):
        states[:, language.indices.tolist()] = language.alpha * torch.tensor(language.values)
        return states

    while True:
        with hooked(oracle, ("residual", language.layer, edited, overwrite)):
            token = int(oracle.logits(tokens)[-1].argmax())
        history = np.pad(tokens, (0, 256 - len(tokens)), constant_values=tokens[0])
        found = advance(np.array([marks]), np.array([token]), history[None])
        marks, tokens = Marks(*found[0].tolist()), [*tokens, token]
        edited += [len(tokens) - 1] * (not marks.paused)
        is_over = token == 2 or len(tokens) == start + LIMIT
        if marks.doubt >= DRIFTED or (is_over and marks.watched and marks.total >= marks.has_code):
            kept = len(tokens) - marks.doubted if marks.doubt >= DRIFTED else start
            tokens, edited, marks, since = tokens[:kept], [kept - 1], Marks(1), kept - start
        elif is_over:
            return [x for x in tokens[start:] if x != 2], since


def with_evidence(control):
    evidence = np.random.default_rng(0).integers(-40, 40, 512).astype(np.int8)
    return dataclasses.replace(
        control, languages={"fr": control["fr"].having(evidence=evidence)}, protect=True
    )


@pytest.fixture(scope="module")
def expected(oracle, tiny, control):
    language = with_evidence(control)["fr"]
    found = [expected_output(oracle, tiny, x, language, n > 1) for n, x in enumerate(ENGLISH[:14])]
    starts = {since if since is None else since > 0 for _, since in found[2:]}
    assert starts == {None, False, True}  # left alone, begun again, and taken back in part
    return [tokens for tokens, _ in found]


@pytest.mark.parametrize("engine", ["plain", "bursts", "small cache"])
def test_outputs_follow_the_rules(
    engine, expected, tiny_folder, control, use_sizes, limit_cache, monkeypatch
):
    if engine != "plain":
        use_sizes(
            page=16,
            lookahead=1,
            burst=4 if engine == "bursts" else 1,
            compiles_ahead=engine == "bursts",
        )
        monkeypatch.setattr(scheduler, "_STEPS_WORTH_BURSTS", 0)
    model = ld.load_model(tiny_folder, dtype="float32", mesh=1)
    monkeypatch.setattr("langdims_jax.runtime.scheduler._HEADROOM", 0)
    preempted = limit_cache(model, 300 if engine == "small cache" else 10**5)
    langs = [ld.Steering("fr", steer="on_drift" if n > 1 else None) for n in range(14)]
    found = ld.generate(
        model, ENGLISH[:14], with_evidence(control), langs, ld.Decoding(LIMIT), log_probs=True
    )
    assert [output.tokens for output in found] == expected
    assert all(len(x.log_probs) == len(x.tokens) for x in found)
    assert bool(preempted) == (engine == "small cache")


def test_going_back_past_a_window(control, tmp_path):
    make_checkpoint(tmp_path, "mistral", sliding_window=5)
    model, oracle = ld.load_model(tmp_path, dtype="float32", mesh=1), Oracle(tmp_path)
    own = dataclasses.replace(
        with_evidence(control), model=control.model | {"family": "mistral"}, steer="on_drift"
    )
    found = ld.generate(
        model,
        ENGLISH[:3],
        own,
        decoding=ld.Decoding(LIMIT),
        log_probs=True,
        allow_other_weights=True,
    )
    expected = [expected_output(oracle, model, x, own["fr"], True) for x in ENGLISH[:3]]
    assert [x.tokens for x in found] == [x for x, _ in expected] and {x for _, x in expected} != {
        None
    }


def test_a_stream_shows_nothing_that_is_taken_back(tiny, control):
    how = with_evidence(control), ld.Steering("fr", steer="on_drift"), ld.Decoding(LIMIT)
    streamed = ["".join(ld.stream_text(tiny, prompt, *how)) for prompt in ENGLISH[:14]]
    assert streamed == ld.generate(tiny, ENGLISH[:14], *how)


def test_a_paused_control_leaves_other_edits_on(tiny, control):
    content = control["fr"].having(evidence=np.full(512, -40, np.int8))
    never = dataclasses.replace(control, languages={"fr": content}, steer="on_drift")
    how = {"decoding": ld.Decoding(8), "edits": [ld.Add(2, np.arange(64) / 99)]}
    assert ld.generate(tiny, ENGLISH[:2], never, **how) == ld.generate(tiny, ENGLISH[:2], **how)


def test_find_stores_when_to_steer(cli, tiny_folder, tmp_path):
    model = f"--model={tiny_folder}", "--dtype=float32", "--mesh=1"
    small = "--sentences=8", "--tuning_sentences=2", "--task=chat", "--langs=fr"
    cli("find", *model, *small, "--steer=on_drift", f"--out={tmp_path}/control")
    control = ld.load_control(tmp_path / "control")
    assert (control.steer, control.protect, control.positions) == ("on_drift", True, "answer")
    assert control["fr"].evidence.shape == (512,)


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_chat_control_tries_its_instruction_first_and_reads_only_that(
    lookahead, tiny_folder, control, use_sizes, monkeypatch
):
    use_sizes(lookahead=lookahead)
    model, prompts = (
        ld.load_model(tiny_folder, dtype="float32", mesh=1),
        [" ".join(ENGLISH[n : n + 6]) for n in range(3)],
    )
    foreign = control["fr"].having(evidence=np.full(512, 40, np.int8))
    plain = dataclasses.replace(control, languages={"fr": foreign}, steer="on_drift")
    chat = dataclasses.replace(
        plain, record={"settings": {"task": "chat", "named_template": "{source} In {language}:"}}
    )
    how = {
        "decoding": ld.Decoding(6),
        "edits": [ld.Add(2, np.arange(64) / 99, positions=-1)],
        "log_probs": True,
    }
    expected = ld.generate(model, [f"{x} In French:" for x in prompts], plain, **how)
    read, forward = [], model.runner.forward
    monkeypatch.setattr(
        model.runner, "forward", lambda *x: read.append(int(x[1].parts.firsts[-1])) or forward(*x)
    )
    found = ld.generate(model, prompts, chat, **how)
    assert [(x.tokens, len(x.log_probs)) for x in found] == [(x.tokens, 6) for x in expected]
    assert sum(read) < 1.3 * sum(map(len, model.encode(prompts)))
    for request in ("Sort it in PYTHON.", "用C++写", "Why does `x` fail?"):
        assert ld.generate(model, request, chat, **how) == ld.generate(model, request, plain, **how)
    assert "".join(ld.stream_text(model, prompts[0], chat, **how)) == expected[0]


@pytest.mark.parametrize(("text", "stays"), [('{"a": "the"}', True), ("1943", False)])
def test_only_code_may_end_without_showing_the_language(text, stays, tiny, control, monkeypatch):
    (tokens,), (prompt,) = tiny.tokenizer.encode_whole([text], False), tiny.encode(["Hi"])
    script, taken_back = jnp.array([*[0] * len(prompt), *tokens, 2]), []

    def choose(sampler, logits, history, keys):  # the history is padded with its first token
        return script[1 + (history != prompt[0]).sum(1)]

    monkeypatch.setattr(Sampler, "choose", choose)
    steer_from = scheduler.TextScheduler._steer_from
    monkeypatch.setattr(
        scheduler.TextScheduler, "_steer_from", lambda *x: taken_back.append(steer_from(*x))
    )
    model = ld.load_model(tiny.checkpoint.folder, dtype="float32", mesh=1)
    foreign = control["fr"].having(evidence=np.full(512, 40, np.int8))
    own = dataclasses.replace(control, languages={"fr": foreign}, steer="on_drift")
    assert ld.generate(model, "Hi", own) == [text] and bool(taken_back) != stays
