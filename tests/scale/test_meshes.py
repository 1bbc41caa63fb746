import json
import shutil

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.finetune.stage import Stage, Trainee
from langdims_jax.hardware import devices
from langdims_jax.hardware.mesh_shape import MeshShape, parse_mesh
from langdims_jax.runtime.generate import completing
from tests.helpers import ENGLISH, FRENCH

LLAMA_2_70B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def test_a_mesh_is_read_as_people_type_it():
    assert [parse_mesh(x) for x in ("4x2", " 4 X 2", "4×2", "4,2")] == [(4, 2)] * 4
    assert [parse_mesh(x) for x in ("8", 8, "Auto", None)] == [8, 8, None, None]
    for text in ("0x2", "4x", "x", "2x2x2", "-1"):
        with pytest.raises(ld.InputError, match="DATAxMODEL"):
            parse_mesh(text)


@pytest.mark.parametrize(("room", "shape"), [(2, (4, 1)), (1, (2, 2)), (0.5, (1, 4))])
def test_the_default_is_as_many_copies_as_fit(room, shape, tiny, tiny_folder, monkeypatch):
    monkeypatch.setattr(devices, "device_bytes", lambda: room * 4 * tiny.parameters)
    assert ld.LanguageModel(tiny_folder, "float32").shape == shape


def test_copies_are_loaded_only_for_work_that_needs_them(tiny_folder, monkeypatch):
    model, used = ld.LanguageModel(tiny_folder, "float32"), []

    class Idle:
        def __init__(self, runner, *_):
            used.append(runner._mesh.devices.item().id)
            self.run = lambda *_: []

    monkeypatch.setattr(completing, "scheduler_for", Idle)
    for count, copies in {20: 1, 40: 2, 100: 4}.items():
        used.clear()
        ld.generate(model, ENGLISH[:count])
        assert sorted(used) == list(range(copies))


@pytest.mark.parametrize("shape", [(1, 32), (2, 16), (4, 8), (8, 4), (16, 2)])
def test_a_copy_lies_on_few_hosts_and_on_neighbouring_chips(shape):
    class Chip:
        platform, device_kind, core_on_chip, client = "tpu", "TPU v5 lite", 0, None

        def __init__(self, x, y):
            self.coords, self.id, self.process_index = (x, y, 0), 4 * y + x, x // 2 + y // 2 * 2

    chips = sorted((Chip(x, y) for y in range(8) for x in range(4)), key=lambda x: x.process_index)
    grid = devices.arrange(chips, MeshShape(*shape))
    assert set(grid.flat) == set(chips) and (shape[0] > 1 or list(grid.flat) != chips)
    for row in grid:
        assert len({chip.process_index for chip in row}) == max(1, shape[1] // 4)
        assert np.prod(np.ptp([chip.coords for chip in row], axis=0) + 1) == shape[1]


def test_training_splits_weights_and_moments(mt5):
    stage, mesh = (
        Stage("", [], list(map(Pair, ENGLISH, FRENCH, strict=True))),
        devices.make_mesh(MeshShape(1, 4)),
    )
    trainee = Trainee(stage, ld.TranslationModel(mt5, "float32"), ld.Training(), mesh)
    for tree in (loaded := trainee.load(), trainee.optimiser.start(loaded)):
        arrays = jax.tree.leaves(tree)
        held = sum(x.addressable_shards[0].data.size for x in arrays)
        assert held < 0.26 * sum(x.size for x in arrays)


def test_a_dry_run_needs_only_the_config(cli, refused, tiny_folder, mt5, bert, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "m", ignore=shutil.ignore_patterns("model*"))
    (folder / "config.json").write_text(json.dumps(LLAMA_2_70B))
    command = "generate", f"--model={folder}", "--dry_run", f"--out={tmp_path / 'out'}"
    found = cli(*command, "--mesh=32", "--device_gb=16")
    assert (found["mesh"], found["fits"], found["parameters"]) == ("2x16", True, 68_976_648_192)
    assert found["bytes"]["weights"] == found["parameters"] // 8
    assert found["bytes"]["cache"] == found["batch_size"] * 192 * 2 * 80 * 128 * 2
    assert not cli(*command, "--mesh=4", "--device_gb=16")["fits"]
    assert "must divide 64" in refused(*command, "--mesh=1x3")
    assert not (tmp_path / "out").exists()
    for name, model in {
        "finetune": mt5,
        "translate": mt5,
        "embed": bert,
        "find": tiny_folder,
    }.items():
        found = cli(name, f"--model={model}", "--dry_run")
        assert (found["mesh"], found["fits"]) == ("1x4" if name == "finetune" else "4x1", True)


def test_running_out_of_memory_ends_with_advice(refused, tiny_folder, monkeypatch):
    monkeypatch.setattr(
        completing, "scheduler_for", lambda *_: jax.numpy.zeros(1 << 50).block_until_ready()
    )
    assert "Lower --batch_size" in refused("generate", f"--model={tiny_folder}", "--prompt=Hi")


def test_one_host_looks_for_no_cluster_and_can_be_profiled(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", None)
    monkeypatch.setenv("SLURM_NTASKS", "2")
    cli("generate", f"--model={tiny_folder}", "--prompt=Hi", f"--profile={tmp_path}")
    assert list(tmp_path.rglob("*.xplane.pb"))
