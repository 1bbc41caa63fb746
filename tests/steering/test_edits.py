import dataclasses
import itertools

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.models.sites import UNEDITED, Site
from langdims_jax.steering.control import LanguageControl
from langdims_jax.steering.edits import Edit, EditSpec, build_edit
from tests.helpers import ENGLISH

PROMPT = ld.fill_template("plain", ENGLISH[0])
DECODING = ld.Decoding(max_new_tokens=10)


def test_overwrite_is_pure_and_touches_only_its_dimensions():
    hidden = np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)
    before, expected = hidden.copy(), hidden.copy()
    expected[..., [5, 1]] = [1.0, -2.0]
    found = jax.jit(ld.overwrite)(hidden, np.array([5, 1]), np.array([2.0, -4.0]), 0.5)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(hidden, before)


def test_an_edit_is_the_overwrite_at_its_own_site_layer_and_rows_and_exact_elsewhere(tiny):
    hidden = np.random.default_rng(0).standard_normal((2, 8), np.float32)
    pattern = np.array([5, 1]), np.float32([2, -4])
    setting = EditSpec(LanguageControl(*pattern, layer=0, alpha=0), Site.PRE_MLP, 3, 0.5)
    edit, entries = build_edit(dataclasses.replace(tiny.config, width=8), [setting])
    for site, layer in itertools.product(Site, range(5)):
        found = edit(site, layer, hidden, np.array([entries[setting].number, UNEDITED]))
        here = (site, layer) == (Site.PRE_MLP, 3)
        first = ld.overwrite(hidden[0], *pattern, 0.5) if here else hidden[0]
        np.testing.assert_array_equal(found, [first, hidden[1]])


def test_rows_of_one_batch_each_match_a_pytorch_hook(tiny, oracle, control):
    cells = itertools.product(("fr", "ja"), (0, 2, 4), (0.5, 3.0), ("both", "prompt", "output"))
    steerings = [ld.Steering(*cell) for cell in cells]
    expected = [
        oracle.generate(
            PROMPT,
            dataclasses.replace(control[each.lang], layer=each.layer, alpha=each.alpha),
            each.positions,
            max_new_tokens=10,
        )
        for each in steerings
    ]
    expected.append(oracle.generate(PROMPT, max_new_tokens=10))
    assert len(set(expected)) > 25
    assert ld.generate(tiny, [PROMPT] * 37, control, [*steerings, None], DECODING) == expected


def test_changing_an_edit_traces_nothing(tiny_folder, control, monkeypatch):
    model, traces = ld.load_model(tiny_folder, dtype="float32"), []
    smaller = ld.find_control(model, "sample", "de", ld.Recipe(layer=1, alpha=2, k=3, sentences=2))
    apply = Edit.__call__
    monkeypatch.setattr(Edit, "__call__", lambda *args: traces.append(1) or apply(*args))
    outputs = {ld.generate(model, PROMPT, decoding=DECODING)[0]}
    first = len(traces)
    elsewhere = dataclasses.replace(control, site="pre_mlp")
    for used, lang in [
        (control, "fr"),
        (control, "ja"),
        (control, ld.Steering("fr", layer=3)),
        (control, ld.Steering("fr", alpha=4)),
        (control, ld.Steering("fr", positions="output")),
        (elsewhere, "fr"),
        (smaller, None),
    ]:
        outputs.update(ld.generate(model, PROMPT, used, lang, DECODING))
    assert len(outputs) == 8
    assert len(traces) == first > 0


@pytest.mark.parametrize(
    ("lang", "message"),
    [
        ("de", "no German, only fr, ja"),
        (None, "give a lang"),
        (ld.Steering("fr", layer=5), "layer is 5, but must be from 0 to 4"),
        (ld.Steering("fr", alpha=float("nan")), "alpha is nan"),
        (["fr", "ja"], "1 prompts but 2 languages"),
    ],
)
def test_bad_steering_is_refused(tiny, control, lang, message):
    with pytest.raises(ld.InputError, match=message):
        ld.generate(tiny, PROMPT, control, lang)
