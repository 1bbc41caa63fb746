"""The public edits, `capture` and `log_probs`, against hooks in PyTorch."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import langdims_jax as ld
from langdims_jax.models.sites import Site
from langdims_jax.steering.interventions.kinds import Affine
from tests.helpers import ENGLISH, FRENCH, SMOL, Oracle, hooked, relative_error

REST = slice(1, None)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def four_kinds(size, layer=2, **where):
    """Each edit, with the same in PyTorch."""
    vector, directions = normal(size), normal(11, size, seed=1)
    directions[2] = 1e3 * (directions[0] - directions[1])
    spanning = np.delete(directions, 2, axis=0).astype(float)
    projector = torch.tensor(np.linalg.pinv(spanning) @ spanning).float()
    return [
        (ld.Add(layer, vector, -0.7, **where), lambda x: x - 0.7 * torch.tensor(vector)),
        (ld.Project(layer, directions, **where), lambda x: x - x @ projector),
        (ld.Apply(layer, jnp.tanh, **where), torch.tanh),
        (
            ld.Overwrite(layer, [5, 3], [2.0, 2.0], **where),
            lambda x: x.index_fill(1, torch.tensor([3, 5]), 2.0),
        ),
    ]


def expected_log_probs(oracle, prompt, continuation):
    start, whole = (oracle.tokenizer(x).input_ids for x in (prompt, prompt + continuation))
    scores = torch.tensor(oracle.logits(whole)).double().log_softmax(-1)
    return np.array([scores[n - 1, whole[n]] for n in range(len(start), len(whole))])


def assert_matches(model, oracle, text, edits, changes, **steering):
    (found,) = ld.capture(model, [text], edits=edits, **steering)
    with hooked(oracle, *changes):
        expected = oracle.states(oracle.tokenizer(text).input_ids)[:-1]
    assert max(map(relative_error, found[:, 1:], expected[:, 1:], strict=True)) < 1e-4
    assert relative_error(found[:, 0], expected[:, 0]) < 1e-4


@pytest.mark.parametrize("site", [site.name.lower() for site in Site])
def test_data_edits_at_every_site(site, tiny, oracle):
    kinds = four_kinds(Site[site.upper()].size(tiny.config), site=site)
    edits, functions = zip(*kinds[:2], kinds[3], strict=True)
    assert_matches(tiny, oracle, ENGLISH[0], edits, [(site, 2, REST, x) for x in functions])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 2, 0, 1)])
def test_edits_act_in_their_order_after_the_control(order, tiny, oracle, control):
    kinds, french = four_kinds(64), control["fr"]
    edits, functions = zip(*(kinds[n] for n in order), strict=True)

    def steer(states):
        states[:, french.indices.tolist()] = french.alpha * torch.tensor(french.values)
        return states

    changes = [("residual", 2, REST, x) for x in (steer, *functions)]
    assert_matches(tiny, oracle, ENGLISH[1], edits, changes, control=control, lang="fr")


@pytest.mark.parametrize("seed", range(20))
def test_composed_edits_equal_the_edits_in_turn(seed):
    rng, edits = np.random.default_rng(seed), [edit for edit, _ in four_kinds(16)]
    edits[2] = ld.Project(2, normal(16, seed=seed))
    run = lambda f, x: f.kept * x + f.shift - f.readers @ x @ f.writers  # noqa: E731
    whole, start = Affine.identity(16), (state := rng.normal(size=16))
    for action in (edits[n].action(16) for n in rng.integers(4, size=6)):
        whole, state = whole.then(action), run(action, state)
    assert np.allclose(run(whole, start), state)


@pytest.mark.parametrize(
    ("where", "edited"),
    [
        ({"first_token": True}, lambda n: slice(None)),
        ({"positions": "prompt"}, lambda n: slice(1, n)),
        ({"positions": "output"}, lambda n: slice(n, None)),
        ({"positions": -1}, lambda n: [n - 1]),
        ({"positions": [0, 3, -2]}, lambda n: [0, 3, n - 2]),
        ({"positions": slice(-3, None, 2)}, lambda n: slice(n - 3, None, 2)),
        ({"positions": slice(4)}, lambda n: slice(1, 4)),
    ],
)
def test_positions_in_log_probs_and_generation(where, edited, tiny, oracle):
    (edit, change), prompt = four_kinds(64, layer=0, **where)[0], ENGLISH[2]
    choices, tokens = [" the cat sat", " the", " a dog", ""], oracle.tokenizer(prompt).input_ids
    found = ld.log_probs(tiny, prompt, choices, edits=[edit], per_token=True)
    (output,) = ld.generate(tiny, prompt, decoding=ld.Decoding(6), edits=edit, log_probs=True)
    with hooked(oracle, ("residual", 0, edited(len(tokens)), change)):
        for own, choice in zip(found, choices, strict=True):
            assert own == pytest.approx(expected_log_probs(oracle, prompt, choice), abs=1e-4)
        logits = torch.tensor(oracle.logits(tokens + output.tokens))[len(tokens) - 1 : -1]
    best = logits.log_softmax(-1).max(-1)
    assert output.tokens == best.indices.tolist() and len(output.tokens) == 6
    assert output.log_probs == pytest.approx(best.values.tolist(), abs=1e-4)


def test_each_prompt_has_edits_of_its_own(tiny, control):
    edits = [[edit] for edit, _ in four_kinds(64, layer=3)] + [None, [ld.Add(4, normal(64))]]
    langs, decoding = ["fr", None] * 3, ld.Decoding(8)
    together = ld.generate(tiny, [ENGLISH[0]] * 6, control, langs, decoding, edits=edits)
    for output, lang, own in zip(together, langs, edits, strict=True):
        assert [output] == ld.generate(tiny, ENGLISH[0], control, [lang], decoding, edits=own)
    assert len(set(together)) == 6


def test_other_data_edits_compile_nothing(tiny, caplog):
    def use(*edits):
        ld.generate(tiny, ENGLISH[0], decoding=ld.Decoding(2), edits=edits)
        ld.capture(tiny, ENGLISH[0], layers=2, edits=edits)
        ld.log_probs(tiny, ENGLISH[0], " and so on", edits=edits)
        return ld.logit_lens(tiny, ENGLISH[0], edits=edits).probabilities

    before = use(ld.Add(1, normal(64)))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        others = [ld.Project(n, normal(3, 64), site="pre_mlp") for n in range(1, 5)]
        assert use(*others, ld.Overwrite(3, 7, 0, positions=-1)) != before
    assert "ompil" not in caplog.text


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (ld.Add(2, np.ones(63)), r"Add at layer 2\): The vector has the shape \(63,\)"),
        (ld.Add(2, np.full(64, np.nan)), "Add.*NaN"),
        (ld.Add(2, np.ones(64), np.inf), "Add.*alpha holds NaN or infinity"),
        (ld.Add(2, ["a"] * 64), "Add.*real numbers"),
        (ld.Add(5, np.ones(64)), "Add.*from 0 to 4"),
        (ld.Add(-1, np.ones(64)), "Add.*from 0 to 4"),
        (ld.Add(1.5, np.ones(64)), "Add.*whole number"),
        (ld.Add(0, np.ones(64), site="down"), "Add.*from 1 to 4"),
        (ld.Add(1, np.ones(64), site="mlp"), "Add.*this model's are residual, pre_mlp"),
        (ld.Add(1, np.ones(64), positions=[900]), "Add.*no position 900"),
        (ld.Add(1, np.ones(64), positions="last"), "Add.*positions"),
        (ld.Add(1, np.ones(64), positions=slice(None, None, -1)), "Add.*step"),
        (ld.Overwrite(1, [64], [0]), "Overwrite.*from 0 to 63"),
        (ld.Overwrite(1, [1, 1], 0), "Overwrite.*repeat"),
        (ld.Overwrite(1, [1, 2], [0, 0, 0]), "Overwrite.*values has the shape"),
        (ld.Overwrite(1, [0.5], 0), "Overwrite.*whole numbers"),
        (ld.Project(1, np.zeros(64)), "Project.*zero"),
        (ld.Project(1, np.ones((64, 2))), "Project.*shape"),
        (ld.Apply(1, lambda x: x[..., :3]), r"Apply.*gives the shape \(3,\)"),
        (ld.Apply(1, lambda x: None), "Apply.*no single array"),
        (ld.Apply(1, np.asarray), "Apply.*fails under jax.jit"),
    ],
)
def test_a_bad_edit_is_named_before_the_weights_are_read(edit, cause, tiny_folder):
    model, edits = ld.LanguageModel(tiny_folder), [ld.Add(1, np.ones(64)), edit]
    for use in (ld.generate, ld.capture, ld.logit_lens, lambda *x, **y: ld.log_probs(*x, "b", **y)):
        with pytest.raises(ld.InputError, match=rf"^Edit 2 \({cause}"):
            use(model, "a b", edits=edits)
    assert "runner" not in vars(model)


def test_what_is_no_list_of_edits_is_refused(tiny):
    for edits, cause in ((np.ones(64), "An edit is"), ([[1]], "An edit is"), ([[], []], "2 lists")):
        with pytest.raises(ld.InputError, match=cause):
            ld.generate(tiny, "a", edits=edits)


def test_each_edit_on_a_real_model():
    model, oracle = ld.load_model(SMOL, dtype="float32", mesh=1), Oracle(SMOL)
    kinds = [four_kinds(576, layer)[n] for n, layer in enumerate((8, 14, 1, 20))]
    edits, changes = [x for x, _ in kinds], [("residual", x.layer, REST, y) for x, y in kinds]
    assert_matches(model, oracle, FRENCH[0], edits, changes)
    (found,) = ld.log_probs(model, ENGLISH[0], f" {FRENCH[0]}", edits=edits, per_token=True)
    with hooked(oracle, *changes):
        assert relative_error(found, expected_log_probs(oracle, ENGLISH[0], f" {FRENCH[0]}")) < 1e-4
