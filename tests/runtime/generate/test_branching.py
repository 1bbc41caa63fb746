import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.hardware.step_sizes import step_sizes_for
from langdims_jax.runtime import kv_cache, model_runner
from langdims_jax.runtime.generate import scheduler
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
    ("batch_size", "layers_per_call", "slots", "site", "devices"),
    [
        (None, 1, None, "residual", 1),
        (5, 1, None, "pre_mlp", 1),
        (16, 2, None, "residual", 2),
        (16, 1, 900, "residual", 1),
    ],
)
def test_sharing_lower_layers_changes_no_output(
    tiny, tiny_folder, control, monkeypatch, batch_size, layers_per_call, slots, site, devices
):
    if jax.device_count() < devices:
        pytest.skip("needs more devices")
    control = dataclasses.replace(control, site=site, edit_first_token=site == "pre_mlp")
    usable = [each for each in STEERINGS if site == "residual" or not each or each.layer]
    cells = random.Random(batch_size).sample(list(itertools.product(PROMPTS, usable)), 130)
    prompts, steerings = zip(*cells, strict=True)
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "_sharing_pays", lambda *_: False)
        expected = ld.generate(tiny, prompts, control, steerings, DECODING)

    plan = step_sizes_for(np.dtype("float32"))
    plan = dataclasses.replace(plan, layers_per_call=layers_per_call, lookahead=devices - 1)
    monkeypatch.setattr(kv_cache, "step_sizes_for", lambda dtype: plan)
    model, waves = ld.load_model(tiny_folder, dtype="float32", mesh=f"1x{devices}"), []
    if slots:
        monkeypatch.setattr(
            kv_cache, "free_bytes", lambda mesh: slots * 16 * model.runner.key_bytes
        )
    read = scheduler.read_branching
    monkeypatch.setattr(scheduler, "read_branching", lambda *args: waves.append(read(*args)))
    assert (
        ld.generate(model, prompts, control, steerings, DECODING, batch_size=batch_size) == expected
    )
    assert waves and len(set(expected)) > 60


def test_the_layers_below_an_edit_are_computed_once_for_each_prompt(tiny, control, monkeypatch):
    tokens, run_stage = [0] * 4, tiny.runner.run_stage

    def spy(index, pool, step, *rest):
        is_prefill = step.layout.tiles.shape[1] > 1
        tokens[index] += is_prefill * int((step.layout.slots != 0).sum())
        return run_stage(index, pool, step, *rest)

    monkeypatch.setattr(tiny.runner, "run_stage", spy)
    steerings = [ld.Steering("fr", layer, alpha) for layer in (2, 3) for alpha in (1, 2, 3, 4)]
    prompts = [f"{letter} {sentence}" for letter, sentence in zip("QWXYZ", ENGLISH, strict=False)]
    ld.generate(tiny, np.repeat(prompts, 8).tolist(), control, steerings * 5, DECODING)
    once = sum(len(each) - 2 for each in tiny.encode(prompts))  # but BOS and the last token
    assert tokens == [1 + once, 1 + once, 1 + 5 * once, 1 + 9 * once]
