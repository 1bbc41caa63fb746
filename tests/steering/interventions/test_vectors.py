import gguf
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.cli.main import run
from tests.helpers import ENGLISH

VECTORS = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = gguf.GGUFWriter("v.gguf", "controlvector")  # as repeng writes it
    for block in (1, 2):
        writer.add_tensor(f"direction.{block}", VECTORS[block + 1])
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file):
        write()
    writer.write_tensors_to_file()
    writer.close()
    np.save("all.npy", VECTORS)
    np.save("one.npy", VECTORS[3])
    np.save("narrow.npy", VECTORS[3, :9])
    np.save("pickle.npy", np.array([{}]))
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "v.gguf").read_bytes()[:-100])


@pytest.fixture
def command(files, tiny_folder):
    model = f"--model={tiny_folder}", "--dtype=float32", "--mesh=1"
    return "generate", *model, f"--prompt={ENGLISH[0]}", "--max_new_tokens=8"


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        (["--vector=v.gguf", "--alpha=-2"], [2, 3]),
        (["--vector=all.npy", "--vector_layers=1:2", "--vector_alpha=-2"], [1, 2]),
        (["--vector=one.npy", "--layer=3", "--alpha=-2"], [3]),
    ],
)
def test_a_vector_from_the_command_line(flags, layers, command, cli, tiny):
    edits = [ld.Add(layer, VECTORS[layer], -2) for layer in layers]
    (expected,) = ld.generate(
        tiny, ENGLISH[0], None, None, ld.Decoding(8), edits=edits, log_probs=True
    )
    (row,) = cli(*command, *flags, "--log_probs")["rows"]
    assert [row["output"], row["output_log_probs"]] == [expected, expected.log_probs]


def test_a_file_of_outputs_resumes_only_with_its_own_vector(command, cli, refused):
    cli(*command, "--out=plain.jsonl")
    cli(*command, "--out=added.jsonl", "--vector=v.gguf")
    assert cli(*command, "--out=added.jsonl", "--vector=v.gguf")["resumed"] == 1
    for flags in (
        ["--out=plain.jsonl", "--vector=v.gguf"],
        ["--out=added.jsonl"],
        ["--out=plain.jsonl", "--log_probs"],
    ):
        assert "other settings" in refused(*command, *flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--vector=one.npy"], "name the layer"),
        (["--vector=narrow.npy", "--layer=1"], "(9,)"),
        (["--vector=v.gguf", "--layer=1"], "only for 2, 3"),
        (["--vector=pickle.npy"], "no readable"),
        (["--vector=cut.gguf"], "no readable"),
        (["--vector=none.npy"], "no readable"),
        (["--vector_alpha=1"], "need --vector"),
        (["--stream", "--out=a.jsonl"], "--stream"),
    ],
)
def test_bad_vectors_are_refused(flags, cause, command, refused):
    assert cause in refused(*command, *flags)


def test_streamed_pieces_make_the_output_and_hold_back_a_stop_string(command, tiny, capsys):
    (whole,) = ld.generate(tiny, ENGLISH[0], decoding=ld.Decoding(30))
    for stop in ([], [whole[12:20]], [f"{whole[12:20]}?!"]):
        pieces = list(ld.stream_text(tiny, ENGLISH[0], decoding=(how := ld.Decoding(30, stop))))
        assert len(pieces) > 2 and ["".join(pieces)] == ld.generate(tiny, ENGLISH[0], decoding=how)
    assert run([*command, "--max_new_tokens=30", "--stream"]) == 0
    assert capsys.readouterr().out == f"{whole}\n"
