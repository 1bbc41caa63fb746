import json
import random

import pytest

from langdims_jax import InputError
from langdims_jax.runtime.outputs import RowWriter, exclusive, is_unfinished


@pytest.mark.parametrize("seed", range(5))
def test_rows_survive_kills_that_tear_a_line_and_end_in_order(tmp_path, seed):
    rng, path, finished = random.Random(seed), tmp_path / "out.jsonl", set()
    while missing := (writer := RowWriter(path, 30, {"a": 1}, {})).missing:
        assert set(missing) == set(range(30)) - finished and is_unfinished(path)
        for index in rng.sample(missing, min(7, len(missing))):
            writer.add(index, {"output": f"é\u2028{index}"})
            finished.add(index)
        with rng.choice([path, tmp_path / "out.jsonl.partial"]).open("ab") as file:
            file.write(b'{"output": "\xc3')
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    assert rows == [{"output": f"é\u2028{index}"} for index in range(30)]
    assert not is_unfinished(path)


def test_other_settings_and_other_files_are_left_alone(tmp_path):
    path = tmp_path / "out.jsonl"
    RowWriter(path, 2, {"seed": 1}, {}).add(1, {"output": "early"})
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        RowWriter(path, 2, {"seed": 2}, {})
    path.unlink()
    assert RowWriter(path, 2, {"seed": 2}, {}).missing == [0, 1]

    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        RowWriter(tmp_path / "notes.txt", 2, {}, {})
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_two_runs_cannot_share_an_output(tmp_path):
    with exclusive(tmp_path / "out"):  # noqa: SIM117
        with pytest.raises(InputError, match="Another run"), exclusive(tmp_path / "out"):
            pass


def test_a_version_1_run_resumes(tmp_path):
    (tmp_path / "out").write_text('{"output": "a"}\n')
    (tmp_path / "out.partial").write_text('[2, {"output": "c"}]\n')
    (tmp_path / "out.meta.json").write_text('{"version": 1, "settings": {"seed": 0}}')
    RowWriter(tmp_path / "out", 3, {"seed": 0}, {}).add(1, {"output": "b"})
    assert (tmp_path / "out").read_text() == "".join(f'{{"output": "{c}"}}\n' for c in "abc")
