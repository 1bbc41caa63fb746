"""A full disk, a second run, cut files and odd input: nothing is lost or misread."""

import contextlib
import gc
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import jax
import pytest

import langdims_jax as ld
from langdims_jax.cli.main import run
from langdims_jax.hardware import compilation
from langdims_jax.store.lock import locked
from tests.scale.jobs import assert_agree

LOCKS = {
    "find": "",
    "generate": "",
    "sweep": "sweep.json",
    "embed": "vectors",
    "typology": "study.json",
    "finetune": "metrics.json.meta.json",
}


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", LOCKS)
def test_a_second_run_and_a_full_disk_change_no_result(name, jobs, cli, refused, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    cli(*jobs.commands(whole, "1x1")[name])
    command = jobs.commands(cut, "1x1")[name]
    with locked(cut / name / LOCKS[name]):
        assert "Another run is writing" in refused(*command)
    largest = max(path.stat().st_size for path in whole.rglob("*") if path.is_file())
    with room_for(largest * 3 // 4):
        assert "The disk is full" in refused(*command)
    cli(*command)
    assert_agree(name, whole, cut)


def test_cut_files_are_refused_with_advice(jobs, cli, refused, tmp_path):
    def halve(path):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    commands = jobs.commands(tmp_path, "1x1")
    halve(Path(shutil.copy(jobs.inputs / "control", tmp_path)))
    assert "run find again" in refused(*commands["generate"], f"--control={tmp_path}/control")

    cli(*commands["finetune"])
    shutil.rmtree(tmp_path / "finetune" / "model")
    halve(next(tmp_path.glob("finetune/checkpoints/*/state/ocdbt.process_0/d/*")))
    assert "delete that folder to train" in refused(*commands["finetune"])
    halve(tmp_path / "finetune" / "metrics.json.meta.json")
    assert "meta.json is damaged" in refused(*commands["finetune"])


def test_a_killed_embeds_draft_is_removed(jobs, cli, tmp_path):
    (draft := tmp_path / "embed" / f".eng.npy.{'0' * 32}").parent.mkdir()
    draft.write_bytes(b"half")
    cli(*jobs.commands(tmp_path, "1x1")["embed"])
    assert not draft.exists()


def test_a_cut_compiled_program_is_removed_and_whole_ones_stay(tiny, tmp_path):
    ld.logits(tiny, "Hi")
    whole, cut = (tmp_path / f"{name}-cache" for name in ("whole", "cut"))
    program = next(Path(jax.config.jax_compilation_cache_dir).glob("*-cache")).read_bytes()
    for content in (program[:-9], b""):
        whole.write_bytes(program), cut.write_bytes(content)
        compilation._remove_cut_programs(tmp_path)
        assert (whole.exists(), cut.exists()) == (True, False)


def test_cut_measurements_of_a_sweep_are_made_again(jobs, cli, tmp_path):
    before = cli(*(command := jobs.commands(tmp_path, "1x1")["sweep"]))
    for path in tmp_path.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:50])
    assert cli(*command) == before


def test_text_in_another_encoding_is_refused(refused, tiny, tiny_folder, tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    (tmp_path / "flags").write_bytes(b"--prompt=caf\xe9")
    for flag in (f"--prompt={latin}", f"--flagfile={tmp_path}/flags"):
        assert "not UTF-8" in refused("generate", f"--model={tiny_folder}", flag)
    with pytest.raises(ld.InputError, match="not valid Unicode"):
        ld.generate(tiny, latin)


@pytest.mark.parametrize("first", ["", "# A note\r\n", "\r\n"])
def test_a_flagfile_may_start_with_a_byte_order_mark(cli, tmp_path, first):
    (tmp_path / "x.txt").write_text("Bonjour à tous")
    (tmp_path / "inner").write_text(f"{first}--lang=fr\r\n", "utf-8-sig")
    (tmp_path / "outer").write_text(f"--flagfile={tmp_path}/inner\r\n", "utf-8-sig")
    assert cli("score", f"--flagfile={tmp_path}/outer", f"--generations={tmp_path}/x.txt")["n"] == 1


def test_an_interrupt_inside_a_garbage_collection_callback_stops_the_run(monkeypatch):
    def interrupt(*arguments):
        gc.callbacks.remove(interrupt)
        raise KeyboardInterrupt

    def work(values):
        gc.callbacks.append(interrupt)
        gc.collect()
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr("langdims_jax.cli.score.run", work)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert run(["score"]) == 130
    finally:
        signal.signal(signal.SIGINT, usual)
