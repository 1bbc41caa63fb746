"""`capture` and `log_probs` on many texts."""

import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.runtime import replicas
from tests.helpers import ENGLISH, FRENCH, Oracle, hooked, make_checkpoint, relative_error
from tests.steering.interventions.test_kinds import expected_log_probs

TEXTS = [*ENGLISH[:20], "", " ".join(FRENCH[:12]), "a"]  # only BOS, and one of several steps
PROMPTS = [f"{' '.join(ENGLISH[:6])} {text}" for text in FRENCH[:8] for _ in range(4)]
CHOICES = [" the", " a", f" {ENGLISH[7]}", f" {ENGLISH[7]} {ENGLISH[8]}"] * 8


@pytest.mark.parametrize(("site", "layers"), [("residual", [3, 0]), ("gate", [2])])
def test_captured_states_whole_and_pooled(site, layers, tiny, oracle):
    where = {"layers": layers, "site": site}
    whole, means, lasts = (
        ld.capture(tiny, TEXTS, **where, pooling=x) for x in (None, "mean", "last")
    )
    for text, *found in zip(TEXTS, whole, means, lasts, strict=True):
        seen = {}
        keep = [
            (site, n, slice(None), lambda x, n=n, seen=seen: seen.setdefault(n, x)) for n in layers
        ]
        with hooked(oracle, *keep):
            oracle.logits(oracle.tokenizer(text).input_ids)
        states = np.stack([seen[layer] for layer in layers])
        expected = states, states[:, bool(text) :].mean(1), states[:, -1]
        assert [x.shape for x in found] == [x.shape for x in expected]
        assert max(map(relative_error, found, expected, strict=True)) < 1e-4


def test_states_that_would_not_fit_are_refused_but_can_be_streamed(tiny, monkeypatch):
    monkeypatch.setattr("langdims_jax.steering.capture.available_bytes", lambda: 1000)
    with pytest.raises(ld.InputError, match="stream_states"):
        ld.capture(tiny, TEXTS)
    assert [index for index, _ in ld.stream_states(tiny, TEXTS)] == list(range(len(TEXTS)))
    assert ld.capture(tiny, []) == [] and not len(ld.log_probs(tiny, [], []))


def assert_log_probs_match(model, oracle):
    expected = [expected_log_probs(oracle, *x).sum() for x in zip(PROMPTS, CHOICES, strict=True)]
    assert ld.log_probs(model, PROMPTS, CHOICES) == pytest.approx(expected, rel=1e-5)


def test_what_prompts_share_is_read_once(tiny, oracle, monkeypatch):
    read, forward = [], tiny.runner.forward

    def spy(cache, step, *rest):
        read.append(int(step.parts.firsts[-1]))
        return forward(cache, step, *rest)

    monkeypatch.setattr(tiny.runner, "forward", spy)
    assert_log_probs_match(tiny, oracle)
    wholes = tiny.encode([a + b for a, b in zip(PROMPTS, CHOICES, strict=True)])
    distinct = {tuple(x[:n]) for x in wholes for n in range(1, len(x))}
    assert len(distinct) <= sum(read) <= len(distinct) + 8 * len(tiny.encode([CHOICES[2]])[0])


def test_log_probs_with_windows_pages_and_a_small_cache(tmp_path, use_sizes, limit_cache):
    use_sizes(page=16, lookahead=1)
    make_checkpoint(tmp_path, "cohere2", sliding_window=9, sliding_window_pattern=2)
    limit_cache(model := ld.load_model(tmp_path, dtype="float32", mesh=1), 420)
    assert_log_probs_match(model, Oracle(tmp_path))


def test_on_two_split_copies(tiny_folder, tiny, oracle, monkeypatch):
    monkeypatch.setattr(replicas, "_FEWEST_ROWS", 4)
    model = ld.load_model(tiny_folder, dtype="float32", mesh="2x2")
    assert_log_probs_match(model, oracle)
    how = {"pooling": "mean", "edits": [ld.Project(1, np.ones(64))]}
    found, expected = (np.array(ld.capture(x, TEXTS, **how)) for x in (model, tiny))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ld.log_probs(x, ["a"], ["b", "c"]), "1 prompts but 2"),
        (lambda x: ld.log_probs(x, "a", " b" * 2000), "too long"),
        (lambda x: ld.capture(x, "a", layers=[5]), "from 0 to 4"),
        (lambda x: ld.capture(x, "a", pooling="max"), "mean, last"),
        (lambda x: ld.capture(x, [None]), "A prompt is a text"),
    ],
)
def test_bad_input_is_refused(call, cause, tiny):
    with pytest.raises(ld.InputError, match=cause):
        call(tiny)
