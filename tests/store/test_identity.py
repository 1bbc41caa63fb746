"""Any change to a model or an input is refused on the same output, and a mere move is not."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import langdims_jax as ld
from tests.helpers import ENGLISH, FRENCH


def nudge_a_tensor(folder, rng):
    """Flips the lowest bit of one number."""
    path = rng.choice(sorted(folder.glob("*.safetensors")))
    tensors = safetensors.numpy.load_file(path)
    bits = tensors[rng.choice(sorted(tensors))].view(np.uint32).ravel()
    bits[rng.randrange(len(bits))] ^= 1
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})


def edit_json(name, *edits):
    def change(folder, rng):
        content = json.loads((folder / name).read_bytes())
        rng.choice(edits)(content)
        (folder / name).write_text(json.dumps(content))

    return change


def edit_a_row(folder, rng):
    rows = (folder / "prompts.txt").read_text().splitlines()
    rows[rng.randrange(len(rows))] += "!"
    (folder / "prompts.txt").write_text("\n".join(rows))


CHANGES = {
    "tensor": nudge_a_tensor,
    "config": edit_json(
        "config.json",
        lambda x: x["rope_parameters"].update(rope_theta=10001.0),
        lambda x: x.update(rms_norm_eps=2e-6),
        lambda x: x.update(max_position_embeddings=1000),
        lambda x: x.update(eos_token_id=5),
    ),
    "end token": edit_json("generation_config.json", lambda x: x.update(eos_token_id=[2, 7])),
    "tokenizer": edit_json("tokenizer.json", lambda x: x["model"]["merges"].pop()),
    "special token": edit_json("tokenizer_config.json", lambda x: x.update(eos_token="<unk>")),
    "template": lambda folder, _: (folder / "chat_template.jinja").write_text("{{ bos_token }}Hi"),
    "row": edit_a_row,
}


@pytest.mark.parametrize("seed", range(4))
def test_any_one_change_is_refused_and_a_move_resumes(cli, refused, tiny_folder, tmp_path, seed):
    def command(folder):
        inputs = f"--model={folder}", f"--prompts={folder / 'prompts.txt'}", "--mesh=1"
        return "generate", *inputs, "--dtype=float32", "--max_new_tokens=2", f"--out={tmp_path}/x"

    first, rng = shutil.copytree(tiny_folder, tmp_path / "first"), random.Random(seed)
    (first / "prompts.txt").write_text("\n".join(ENGLISH[:3]))
    cli(*command(first))
    for name, change in CHANGES.items():
        change(folder := shutil.copytree(first, tmp_path / name), rng)
        assert "other settings" in refused(*command(folder)), name
    moved = first.rename(tmp_path / "moved")
    for path in moved.iterdir():
        os.utime(path, (rng.random(), rng.random()))
    assert cli(*command(moved))["resumed"] == 3


@pytest.mark.parametrize("name", ["find", "sweep", "embed", "typology", "finetune"])
def test_every_command_refuses_another_model_with_advice_that_works(
    name, jobs, cli, refused, tmp_path
):
    command = jobs.commands(tmp_path, "1x1")[name]
    cli(*command)
    other = shutil.copytree(command[1].removeprefix("--model="), tmp_path / "other")
    nudge_a_tensor(other, random.Random(0))
    message = refused(*command, f"--model={other}")
    assert re.search(r"other settings \(models?\)", message)
    for place in message.rpartition("delete ")[2].removesuffix(".").split(", "):
        path = tmp_path / name if place == "it" else Path(place)
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    cli(*command, f"--model={other}")


def test_a_control_is_refused_by_a_model_that_differs_in_one_bit(control, tiny_folder, tmp_path):
    nudge_a_tensor(other := shutil.copytree(tiny_folder, tmp_path / "other"), random.Random(1))
    with pytest.raises(ld.InputError, match="weights differ"):
        control.require_fit(ld.LanguageModel(other))


def test_mended_translations_are_not_taken_for_the_old_corpus(cli, refused, tiny_folder, tmp_path):
    (tmp_path / "en.txt").write_text("\n".join(ENGLISH[:4]))
    (tmp_path / "fr.txt").write_text("\n".join(FRENCH[:4]))
    command = "find", f"--model={tiny_folder}", f"--corpus={tmp_path}", "--langs=fr", "--mesh=1"
    command += "--method=distilled", "--alpha=1", "--dtype=float32", f"--out={tmp_path}/control"
    cli(*command)
    (tmp_path / "fr.txt").write_text("\n".join([FRENCH[9], *FRENCH[1:4]]))
    assert "other settings (corpus)" in refused(*command)
