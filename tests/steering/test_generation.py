"""Prompts reach the model as they were meant, and outputs say how they ended."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import langdims_jax as ld
from tests.helpers import ENGLISH, FRENCH, disguised, script_outputs


@pytest.fixture
def model(tiny_folder):
    return f"--model={tiny_folder}", "--dtype=float32", "--mesh=1"


def with_french(control, **changes):
    return dataclasses.replace(
        control, languages={"fr": dataclasses.replace(control["fr"], **changes)}
    )


def test_rows_say_how_they_ended_and_the_cut_ones_are_counted(cli, model, tiny, tmp_path):
    whole = ld.generate(tiny, ENGLISH[:12], decoding=ld.Decoding(4))
    expected = ["stop" if "e" in text else text.finish_reason for text in whole]
    prompts = (f"--prompt={text}" for text in ENGLISH[:12])
    found = cli(
        "generate", *model, *prompts, "--max_new_tokens=4", "--stop=e", f"--out={tmp_path}/x"
    )
    rows = map(json.loads, (tmp_path / "x").read_bytes().splitlines())
    assert [row["finish_reason"] for row in rows] == expected
    assert 0 < found["cut"] == expected.count("length") < 12
    scores = cli("score", f"--generations={tmp_path}/x", "--lang=fr")
    assert scores["cut"] == pytest.approx(100 * found["cut"] / 12)


def test_a_full_context_is_a_cut(tiny):
    (output,) = ld.generate(tiny, "猫" * 340)
    assert output.finish_reason == "length"


@pytest.mark.parametrize("tensor", ["layers.1.mlp.down_proj", "lm_head"])
def test_weights_with_nan_are_refused(tiny_folder, tmp_path, tensor):
    for path in shutil.copytree(tiny_folder, tmp_path / "model").glob("*.safetensors"):
        tensors = safetensors.numpy.load_file(path)
        for name in filter(lambda name: tensor in name, tensors):
            tensors[name][3, 3] = np.nan
        safetensors.numpy.save_file(tensors, path)
    model = ld.load_model(tmp_path / "model", dtype="float32", mesh=1)
    uses = [
        lambda: ld.generate(model, ENGLISH[:2]),
        lambda: ld.generate(model, ENGLISH[:2], decoding=ld.Decoding(temperature=1, top_k=5)),
        lambda: ld.logit_lens(model, "Hi"),
        lambda: ld.logits(model, "Hi"),
        lambda: ld.find_control(model, "sample", "fr", ld.Recipe(layer=2, alpha=1, sentences=2)),
    ]
    for use in uses[: 4 if tensor == "lm_head" else 5]:
        with pytest.raises(ld.InputError, match="NaN"):
            use()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": np.full(16, np.nan)}, "NaN"),
        ({"alpha": float("inf")}, "NaN"),
        ({"operation": "multiply"}, "operation is 'multiply'"),
        ({"indices": np.arange(16) + 60}, "a unit that the model lacks"),
    ],
)
def test_a_control_that_makes_no_sense_is_refused(tiny, control, changes, message):
    with pytest.raises(ld.InputError, match=message):
        ld.generate(tiny, "Hi", with_french(control, **changes))


def test_a_stored_control_with_nan_is_refused_by_name(control, tmp_path):
    spoilt = with_french(control, values=control["fr"].values.copy())
    spoilt["fr"].values[0] = np.nan
    spoilt.save(tmp_path / "spoilt")
    with pytest.raises(ld.InputError, match="spoilt: The control holds NaN"):
        ld.load_control(tmp_path / "spoilt")


def test_states_are_not_passed_off_as_steered(tiny, control):
    with pytest.raises(ld.InputError, match="unsteered"):
        ld.hidden_states(tiny, "Hi", control)
    for recipe in (
        ld.Recipe("recover", alpha=1, sentences=2),
        ld.Recipe("distilled", alpha=1, k=40, sentences=1),
    ):
        french = ld.find_control(tiny, "sample", "fr", recipe)["fr"]
        with pytest.raises(ld.InputError, match="several layers"):
            ld.overwrite(ld.hidden_states(tiny, "Hi")[french.layer], french.indices, french.values)


def test_a_templates_columns_are_filled_or_refused(cli, refused, model, tiny, tmp_path):
    (tmp_path / "x.jsonl").write_text(json.dumps({"source": "Hi", "Word count": 7, "share": 0.5}))
    command = "generate", *model, f"--prompts={tmp_path}/x.jsonl", "--max_new_tokens=4"
    (row,) = cli(*command, '--template={source} {word count} {share} {{x}} {"a": {}}')["rows"]
    assert [row["output"]] == ld.generate(tiny, 'Hi 7 0.5 {x} {"a": {}}', decoding=ld.Decoding(4))
    assert "{shaer}, but" in refused(*command, "--template={source} {shaer}")
    with pytest.raises(ld.InputError, match="no such column"):
        ld.fill_template("{source} {langauge}", "Hi", "fr")


def test_a_chat_control_brings_its_template(cli, model, tiny, control, tmp_path):
    chatty, decoding = (
        dataclasses.replace(control, record={"settings": {"chat": True}}),
        ld.Decoding(6),
    )
    plain, chat = (ld.generate(tiny, "Hi", control, "fr", decoding, chat=x) for x in (False, True))
    assert ld.generate(tiny, "Hi", chatty, "fr", decoding) == chat != plain
    assert "User" in "".join(ld.logit_lens(tiny, "Hi", chatty, "fr").inputs)
    chatty.save(tmp_path / "chat")
    command = "generate", *model, f"--control={tmp_path}/chat", "--lang=fr", "--prompt=Hi"
    found = (
        cli(*command, "--max_new_tokens=6", *x)["rows"][0]["output"] for x in ([], ["--nochat"])
    )
    assert list(found) == [*chat, *plain]


def test_a_control_that_failed_is_saved_with_a_bad_exit_and_its_export_says_so(
    cli, model, tmp_path, caplog
):
    flags = "--corpus=sample", "--langs=fr", "--layer=2", "--tuning_sentences=1", "--sentences=2"
    assert cli("find", *model, *flags, f"--out={tmp_path}/c")["failed"] == ["fr"]
    caplog.clear()
    cli("export", f"--control={tmp_path}/c", "--format=pytorch", f"--out={tmp_path}/c.py")
    assert "No setting worked for French" in caplog.text


def test_no_option_changes_the_method_unasked(cli, refused, model, tmp_path):
    command = "find", *model, "--task=chat", "--langs=fr", "--sentences=1", f"--out={tmp_path}/c"
    assert "has no layer" in refused(*command, "--layer=2")
    assert cli(*command, "--alpha=1")["method"] == "distilled"


def test_find_succeeds_in_a_language_that_fasttext_lacks(tiny, monkeypatch):
    script_outputs(
        monkeypatch, lambda x: x.example.reference[3:] if x.cell.layer == 3 else x.example.source
    )
    corpus = {"en": ENGLISH, "ryu": disguised(FRENCH)}
    found = ld.find_control(tiny, corpus, "ryu", ld.Recipe("paper", sentences=2))["ryu"]
    assert (found.works, found.layer) == (True, 3) and "n-grams" in found.tuning["identifier"]
