import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.runtime.generate import branching
from tests.helpers import ENGLISH

# Shared prefixes, a prefix of another, one token after BOS, and one longer than a step.
PROMPTS = [
    *(ld.fill_template("plain", sentence) for sentence in ENGLISH[:5]),
    "Translate the",
    "A",
    " ".join(ENGLISH[:14]),
]
STEERINGS = [
    None,
    *itertools.starmap(ld.Steering, itertools.product(("fr", "ja"), range(5), (1.0, 3.0))),
    ld.Steering("fr", 3, 2.0, "prompt"),
    ld.Steering("fr", 3, 2.0, "output"),
]
DECODING = ld.Decoding(max_new_tokens=4, repetition_penalty=1.3)


@pytest.mark.parametrize(
    ("batch_size", "layers_per_call", "slots", "site", "devices", "page"),
    [
        (None, 1, None, "residual", 1, 1),
        (5, 1, None, "pre_mlp", 1, 1),
        (16, 2, None, "residual", 2, 4),
        (16, 1, 900, "residual", 1, 1),
    ],
)
def test_sharing_lower_layers_changes_no_output(
    tiny,
    tiny_folder,
    control,
    monkeypatch,
    use_sizes,
    limit_cache,
    batch_size,
    layers_per_call,
    slots,
    site,
    devices,
    page,
):
    if jax.device_count() < devices:
        pytest.skip("needs more devices")
    control = dataclasses.replace(control, site=site, edit_first_token=site == "pre_mlp")
    usable = [each for each in STEERINGS if site == "residual" or not each or each.layer]
    cells = random.Random(batch_size).sample(list(itertools.product(PROMPTS, usable)), 130)
    prompts, steerings = zip(*cells, strict=True)
    with monkeypatch.context() as patch:
        patch.setattr(branching, "_sharing_pays", lambda *_: False)
        expected = ld.generate(tiny, prompts, control, steerings, DECODING)

    use_sizes(layers_per_call=layers_per_call, lookahead=devices - 1, page=page)
    model, waves = ld.load_model(tiny_folder, dtype="float32", mesh=f"1x{devices}"), []
    if slots:
        limit_cache(model, slots)
    read = branching.BranchingScheduler._read
    monkeypatch.setattr(branching.BranchingScheduler, "_read", lambda *x: waves.append(read(*x)))
    assert (
        ld.generate(model, prompts, control, steerings, DECODING, batch_size=batch_size) == expected
    )
    assert waves and len(set(expected)) > 60


def test_the_layers_below_an_edit_are_computed_once_for_each_prompt(tiny, control, monkeypatch):
    tokens, run_stage = [0] * 4, tiny.runner.run_stage

    def spy(index, pool, step, *rest):
        tokens[index] += (step.shape.tile > 1) * int(step.parts.firsts[-1])
        return run_stage(index, pool, step, *rest)

    monkeypatch.setattr(tiny.runner, "run_stage", spy)
    steerings = [ld.Steering("fr", layer, alpha) for layer in (2, 3) for alpha in (1, 2, 3, 4)]
    prompts = [f"{letter} {sentence}" for letter, sentence in zip("QWXYZ", ENGLISH, strict=False)]
    ld.generate(tiny, np.repeat(prompts, 8).tolist(), control, steerings * 5, DECODING)
    once = sum(len(each) - 2 for each in tiny.encode(prompts))  # but BOS and the last token
    assert tokens == [1 + once, 1 + once, 1 + 5 * once, 1 + 9 * once]
