"""The code that only an accelerator takes, run on a CPU in bfloat16."""

import jax

import langdims_jax as ld
from tests.helpers import ENGLISH


def test_generation_and_translation_agree_with_a_cpus(tiny_folder, mt5, monkeypatch):
    def first_tokens():
        decoder = ld.load_model(tiny_folder, dtype="bfloat16", mesh=1)
        translator = ld.load_translator(mt5, dtype="bfloat16", mesh=1)
        return [
            *ld.generate(decoder, ENGLISH[:6], decoding=ld.Decoding(2, repetition_penalty=1.2)),
            *ld.translate(translator, ENGLISH[:6], max_new_tokens=2, num_beams=2),
        ]

    expected = first_tokens()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert sum(map(str.__eq__, first_tokens(), expected, strict=True)) >= 10  # rounding breaks ties
