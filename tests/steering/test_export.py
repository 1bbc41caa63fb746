import dataclasses
import runpy
import subprocess
import sys

import gguf
import numpy as np
import peft
import pytest

import langdims_jax as ld
from tests.helpers import ENGLISH, Oracle, make_checkpoint

PROMPTS = [ENGLISH[0], "Hi there"]
RECIPES = {
    "distilled": ld.Recipe("distilled", alpha=3, sentences=8),
    "paper": ld.Recipe(layer=0, alpha=1, positions="prompt", edit_first_token=True),
    "pre_mlp": ld.Recipe(layer=2, alpha=2, k=30, site="pre_mlp", positions="output"),
    "answer": ld.Recipe("diffmean", layer=2, alpha=3, positions="answer"),
    "clamp": ld.Recipe("clamp", alpha=1.5),
    "recover": ld.Recipe("recover", alpha=1),
    "kojima": ld.Recipe("kojima", alpha=1, k=100, neuron_sentences=8),
    "lape": ld.Recipe("lape", alpha=9, k=100, neuron_sentences=8),
}


def assert_hooks_agree(model, oracle, recipe, path):
    control, decoding = ld.find_control(model, "sample", "fr", recipe), ld.Decoding(12)
    steer = runpy.run_path(ld.export_control(control, path, "pytorch"))["steer"]
    batch = oracle.tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")

    def generate():
        tokens = oracle.model.generate(**batch, max_new_tokens=12, do_sample=False)
        new = tokens[:, batch.input_ids.shape[1] :]
        return list(map(oracle.text, new))

    with steer(oracle.model):
        steered = generate()
    assert steered == ld.generate(model, PROMPTS, control, decoding=decoding)
    assert steered != generate() == ld.generate(model, PROMPTS, decoding=decoding)


@pytest.mark.parametrize("name", RECIPES)
def test_hooks_give_the_same_text_in_a_padded_batch(name, tiny, oracle, tmp_path):
    assert_hooks_agree(tiny, oracle, RECIPES[name], tmp_path / "hook.py")


def test_hooks_fit_gemma(tmp_path):
    make_checkpoint(tmp_path, "gemma3_text", head_dim=16, tie_word_embeddings=False)
    model = ld.load_model(tmp_path, dtype="float32")
    assert_hooks_agree(model, Oracle(tmp_path), RECIPES["pre_mlp"], tmp_path / "hook.py")


def test_the_hooks_need_no_jax_and_hold_names_as_text(control, tmp_path):
    name = "'\"); raise SystemExit(3) # \\"
    odd = dataclasses.replace(control, model={**control.model, "name": name})
    ld.export_control(odd, tmp_path / "hook.py", "pytorch")
    check = (
        f"import sys, hook; assert hook.CONTROL['model'] == {name!r} and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def test_gguf_counts_blocks_from_zero(cli, refused, tiny, control, tmp_path):
    adding = ld.find_control(tiny, "sample", "fr", ld.Recipe("diffmean", layer=3, alpha=2))
    adding.save(tmp_path / "adds"), control.save(tmp_path / "overwrites")
    command = "export", "--format=gguf", "--lang=French", f"--out={tmp_path / 'x.gguf'}"
    assert "overwrites. Find one with --method=distilled" in refused(
        *command, f"--control={tmp_path / 'overwrites'}"
    )
    cli(*command, f"--control={tmp_path / 'adds'}")
    [tensor] = gguf.GGUFReader(tmp_path / "x.gguf").tensors
    assert tensor.name == "direction.2"
    np.testing.assert_array_equal(tensor.data, 2 * adding["fr"].values.reshape(5, 64)[3])
    assert "other settings (format)" in refused(
        *command, f"--control={tmp_path / 'adds'}", "--format=pytorch"
    )


@pytest.mark.parametrize("positions", ["prompt", "output"])
def test_without_the_cache_the_hooks_are_told_where_the_prompt_ends(
    control, oracle, tmp_path, positions
):
    partial = dataclasses.replace(control, positions=positions)
    steer = runpy.run_path(ld.export_control(partial, tmp_path / "hook.py", "pytorch"))["steer"]
    batch, model = oracle.tokenizer(PROMPTS[0], return_tensors="pt"), oracle.model
    length, options = batch.input_ids.shape[1], {"max_new_tokens": 8, "do_sample": False}
    with steer(model, "fr"):
        tokens = model.generate(**batch, **options)
        for use in (
            lambda: model(tokens),
            lambda: model.generate(**batch, **options, use_cache=False),
        ):
            with pytest.raises(ValueError, match="prompt_length"):
                use()
    with steer(model, "fr", prompt_length=length):
        assert model.generate(**batch, **options, use_cache=False).tolist() == tokens.tolist()
        assert (
            model(tokens).logits[0, length - 1 : -1].argmax(-1).tolist()
            == tokens[0, length:].tolist()
        )


@pytest.mark.parametrize("lang", ["French", "FRA", "fra_Latn"])
def test_the_hooks_take_names_padded_passes_and_blocks_that_give_tuples(
    control, oracle, tmp_path, lang
):
    steer = runpy.run_path(ld.export_control(control, tmp_path / "hook.py", "pytorch"))["steer"]
    model, block = oracle.model, oracle.model.model.layers[control["fr"].layer - 1]
    padded = oracle.tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    with steer(model, "fr"):
        expected = oracle.logits(oracle.tokenizer(PROMPTS[1]).input_ids)
    with (
        block.register_forward_hook(lambda _, x, y: (y,)),
        steer(model, lang),
        block.register_forward_hook(lambda _, x, y: y[0]),
    ):
        found = model(**padded).logits[1, -len(expected) :].detach().numpy()
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_lora_adapter_stands_in_for_an_added_vector(cli, refused, tiny_folder, control, tmp_path):
    # A constant MLP unit makes an exact fit possible, where a real model has many nearly so.
    base = Oracle(make_checkpoint(folder := tmp_path / "base", mlp_bias=True))
    for layer in (base.model.model.layers[1].mlp.gate_proj, base.model.model.layers[1].mlp.up_proj):
        layer.weight.data[0], layer.bias.data[0] = 0, 3
    base.model.save_pretrained(folder, max_shard_size="200KB")
    model = ld.load_model(folder, dtype="float32", mesh=1)
    recipe = ld.Recipe("diffmean", layer=2, alpha=3, sentences=4, edit_first_token=True)
    (adding := ld.find_control(model, "sample", "fr", recipe)).save(tmp_path / "adds")
    command = (
        "export",
        "--format=lora",
        "--lang=fr",
        f"--out={tmp_path}/lora",
        "--dtype=float32",
        "--mesh=1",
    )
    assert "give the model" in refused(*command, f"--control={tmp_path}/adds")
    assert "does not fit" in refused(
        *command, f"--control={tmp_path}/adds", f"--model={tiny_folder}"
    )
    control.save(tmp_path / "overwrites")
    assert "overwrites" in refused(
        *command, f"--control={tmp_path}/overwrites", f"--model={tiny_folder}"
    )
    cli(*command, f"--control={tmp_path}/adds", f"--model={folder}")

    decoding, plain = ld.Decoding(12), ld.generate(model, PROMPTS, decoding=ld.Decoding(12))
    base.model = peft.PeftModel.from_pretrained(base.model, tmp_path / "lora")
    adapted = [base.generate(prompt, max_new_tokens=12) for prompt in PROMPTS]
    assert plain != adapted == ld.generate(model, PROMPTS, adding, decoding=decoding)
