import json
import random

import pytest

from langdims_jax import InputError
from langdims_jax.store.generations import Output, is_unfinished, write_generations
from langdims_jax.store.identity import Identity

INPUTS = [{"prompt": f"é\u2028{n}"} for n in range(30)]
WHOLE = [row | {"output": str(n), "finish_reason": "stop"} for n, row in enumerate(INPUTS)]


def write(path, choose=list, inputs=INPUTS, seed=1):
    """Makes those of the missing rows that are chosen, and returns all that were missing."""
    asked = []

    def make(missing):
        asked.extend(missing)
        return [(index, Output(str(index))) for index in choose(missing)]

    write_generations(path, inputs, Identity({"seed": seed}), make)
    return asked


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def keep_lines(path, numbers):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[n] for n in numbers))


@pytest.mark.parametrize("seed", range(5))
def test_rows_survive_kills_that_tear_a_line_and_end_in_order(tmp_path, seed):
    rng, path, finished = random.Random(seed), tmp_path / "out.jsonl", set()

    def some(missing):
        assert set(missing) == set(range(30)) - finished and is_unfinished(path) == bool(missing)
        finished.update(chosen := rng.sample(missing, min(7, len(missing))))
        return chosen

    while write(path, some):
        with rng.choice([path, tmp_path / "out.jsonl.partial"]).open("ab") as file:
            file.write(b'{"output": "\xc3')
    assert read(path) == WHOLE and not is_unfinished(path)


@pytest.mark.parametrize("seed", range(5))
def test_deleted_rows_are_made_again(tmp_path, seed):
    write(path := tmp_path / "out.jsonl")
    gone = sorted(random.Random(seed).sample(range(30), 1 + 3 * seed))
    keep_lines(path, [n for n in range(30) if n not in gone])
    assert write(path) == gone and read(path) == WHOLE


@pytest.mark.parametrize(
    ("inputs", "kept"),
    [(INPUTS[:3], [0, 2, 1]), (INPUTS[:3], [0, 1, 1, 2]), (INPUTS[:1] * 3, [0, 2])],
)
def test_rows_that_cannot_be_placed_are_refused_with_advice_that_works(tmp_path, inputs, kept):
    write(path := tmp_path / "out.jsonl", inputs=inputs)
    before = read(path)
    keep_lines(path, kept)
    with pytest.raises(InputError, match=r"from line (\d) on") as error:
        write(path, inputs=inputs)
    keep_lines(path, range(int(str(error.value).split("from line ")[1][0]) - 1))
    write(path, inputs=inputs)
    assert read(path) == before


def test_other_settings_and_other_files_are_left_alone(tmp_path):
    write(path := tmp_path / "out.jsonl", lambda missing: [1])
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        write(path, seed=2)
    path.unlink()
    assert write(path, seed=2) == list(range(30))

    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        write(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_input_columns_with_the_names_of_results_are_kept(tmp_path):
    inputs = [{"output": "a", "input_output": "b", "finish_reason": "c"}]
    assert [write(tmp_path / "x", inputs=inputs) for _ in range(2)] == [[0], []]
    assert sorted(read(tmp_path / "x")[0].values()) == ["0", "a", "b", "c", "stop"]


@pytest.mark.parametrize("name", ["x.csv", "x.XLSX", "x.parquet", "x.jsonl.gz"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="JSON Lines"):
        write(tmp_path / name)
    assert not list(tmp_path.iterdir())
