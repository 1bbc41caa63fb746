import csv
import warnings

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import langdims_jax as ld
from langdims_jax.report.figures import house_style, render
from tests.helpers import ENGLISH


@pytest.mark.parametrize("steered", [False, True])
def test_each_layer_is_read_through_the_final_norm_and_head(tiny, oracle, control, steered):
    prompt, french = " ".join(ENGLISH[:14]), control["fr"]

    def overwrite(module, inputs, hidden):
        if steered:
            hidden[:, 1:, french.indices.tolist()] = french.alpha * torch.tensor(french.values)

    with (
        oracle.model.model.layers[french.layer - 1].register_forward_hook(overwrite),
        torch.no_grad(),
    ):
        states = torch.tensor(oracle.states(oracle.tokenizer(prompt).input_ids)[:-1]).float()
        expected = oracle.model.lm_head(oracle.model.model.norm(states)).softmax(-1)
    steering = (control, "fr") if steered else ()
    lens = ld.logit_lens(tiny, prompt, *steering)
    best, chosen = expected.amax(-1), expected.gather(-1, torch.tensor(lens.token_ids)[..., None])
    # Another token may win only at a tie: within float32's rounding of a probability.
    assert (best - chosen[..., 0]).max() <= np.finfo(np.float32).eps and len(lens.positions) > 256
    np.testing.assert_allclose(lens.probabilities, best, rtol=1e-3)
    assert "".join(lens.inputs) == f"<s>{prompt}"
    assert ld.logit_lens(tiny, prompt, *steering, last=3).tokens == [
        row[-3:] for row in lens.tokens
    ]


def test_part_of_a_character_shows_as_bytes_until_it_is_whole(tiny):
    assert ld.logit_lens(tiny, "a猫b").inputs == ["<s>", "a", "<E7>", "<8C>", "猫", "b"]


def test_cjk_text_has_glyphs():
    with house_style(), warnings.catch_warnings():
        warnings.simplefilter("error")
        figure = Figure(figsize=(2, 1))
        figure.text(0, 0.5, "今日は 这个 漢字 한국어 Привет ␣")
        assert render(figure).startswith(b"\x89PNG")


def test_the_command_writes_a_picture_and_a_table_of_plain_text(
    cli, refused, tiny_folder, tmp_path
):
    command = "lens", f"--model={tiny_folder}", f"--out={tmp_path}"
    found = cli(*command, "--prompt==$\\x$+@猫")
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")
    with (tmp_path / "lens.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 5 * len(found["inputs"])
    assert {"'=", "'+", "'@", "猫"} <= {row["input"] for row in rows}
    assert not any(row["token"].lstrip().startswith(tuple("=+-@")) for row in rows)
    assert "other settings (prompt)" in refused(*command, "--prompt=Other")
    cli(*command, "--prompt=Other", f"--out={tmp_path}/other.svg")
    assert (tmp_path / "other.svg").exists() and (tmp_path / "other.csv").exists()
