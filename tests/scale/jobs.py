"""A small job for each heavy command, and what it means for two runs of it to agree."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import langdims_jax as ld
from tests.helpers import ENGLISH, assert_same_results
from tests.t5s import assert_same_model

SWEEP_ROWS = 2 * (4 * 4 + 2 * 5 + 11 + 16)  # for each seed, three rounds and the test


class Jobs(NamedTuple):
    inputs: Path
    decoder: Path
    encoder: Path
    t5: Path
    corpus: Path
    wals: Path

    def commands(self, out, mesh):
        steering = f"--model={self.decoder}", "--corpus=sample", "--langs=fr"
        vectors = f"--model={self.encoder}", f"--corpus={self.corpus}"
        flags = {
            "find": [
                *steering,
                "--layer=2",
                "--sentences=8",
                "--tuning_sentences=6",
                "--cost_sentences=2",
            ],
            "generate": [
                f"--model={self.decoder}",
                f"--control={self.inputs / 'control'}",
                f"--prompts={self.inputs / 'prompts.txt'}",
                *("--lang=fr", "--max_new_tokens=5"),
            ],
            "sweep": [
                *steering,
                *("--methods=paper", "--layers=2,3", "--alphas=1,2", "--sentences=8"),
                *("--select", "--seeds=0,1", "--tuning_sentences=20"),
                *("--test=sample", "--test_sentences=16", "--max_new_tokens=3"),
                "--cost_sentences=4",
            ],
            "embed": [*vectors, "--langs=eng,fra,deu,hin,tur"],
            "typology": [
                *vectors,
                *(f"--wals={self.wals}", "--draws=5", "--variance=0.8", "--tsne_features="),
            ],
            "finetune": [
                f"--model={self.t5}",
                *("--corpus=sample", "--source=en", "--target=fr", "--pairs=40"),
                *("--max_length=4", "--max_epochs=2", "--dropout=0", "--checkpoint_seconds=0"),
            ],
        }
        return {
            name: [name, *own, "--dtype=float32", f"--mesh={mesh}", f"--out={out}/{name}"]
            for name, own in flags.items()
        }


@pytest.fixture(scope="session")
def jobs(tiny_folder, bert, mt5, corpus, wals, control, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    control.save(folder / "control")
    (folder / "prompts.txt").write_text("\n".join(text[:12] for text in ENGLISH), "utf-8")
    return Jobs(folder, tiny_folder, bert, mt5, corpus, wals)


def assert_agree(name, *outs):
    paths = [out / name for out in outs]
    if name == "find":
        first, second = (ld.load_control(path)["fr"] for path in paths)
        assert (first.indices.tolist(), first.alpha) == (second.indices.tolist(), second.alpha)
        assert first.cost == pytest.approx(second.cost, 1e-3)
        np.testing.assert_allclose(first.values, second.values, atol=1e-4)
    elif name == "generate":
        assert paths[0].read_bytes() == paths[1].read_bytes() != b""
    elif name == "sweep":
        first, second = (lines(path / "generations.jsonl") for path in paths)
        assert sorted(first) == sorted(second) and len(first) == SWEEP_ROWS
        assert_same_results(*([*csv.DictReader(lines(path / "results.csv"))] for path in paths))
    elif name == "embed":
        for lang in ("eng", "fra", "deu", "hin", "tur"):
            np.testing.assert_allclose(*(np.load(x / f"{lang}.npy") for x in paths), atol=1e-4)
    elif name == "typology":
        for table, column in (("features", "shuffled"), ("pairs", "svcca"), ("similarity", "fra")):
            first, second = (
                [float(row[column]) for row in csv.DictReader(lines(path / f"{table}.csv"))]
                for path in paths
            )
            assert first and first == pytest.approx(second, abs=1e-4)
    else:
        assert_same_model(*paths)
        first, second = (json.loads((path / "metrics.json").read_bytes()) for path in paths)
        assert first["examples"] == second["examples"]


def lines(path):
    return path.read_text("utf-8").rstrip("\n").split("\n")
