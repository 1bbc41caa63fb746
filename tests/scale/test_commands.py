"""Every heavy command gives one device's results on any mesh, and on two hosts."""

import json
import random
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from langdims_jax.cli import main
from langdims_jax.finetune.checkpoints import Checkpoints
from langdims_jax.finetune.optimiser import Optimiser
from langdims_jax.finetune.stage import Trainee
from langdims_jax.runtime.generate.scheduler import TextScheduler
from tests.scale.jobs import SWEEP_ROWS, assert_agree, lines

ROOT = Path(__file__).parents[2]


def on_hosts(commands, folder, victim=None, death=(), extra=((), ())):
    """Returns each process's exit status and what it printed. Survivors of a kill are stopped."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", f"--processes={len(extra)}"
    logs, processes = [folder / f"log{n}" for n in range(len(extra))], []
    for n, log in enumerate(logs):
        own = json.dumps([[*each, *joining, f"--process={n}", *extra[n]] for each in commands])
        command = [sys.executable, "-m", "tests.scale.host", own]
        with log.open("wb") as file:
            dying = death if n == victim else ()
            processes.append(
                subprocess.Popen([*command, *dying], cwd=ROOT, stdout=file, stderr=file)
            )
    try:
        for process in processes if victim is None else [processes[victim]]:
            process.wait(timeout=600)
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes], [log.read_text("utf-8") for log in logs]


@pytest.fixture(autouse=True)
def private_scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))


@pytest.mark.parametrize("mesh", ["4x1", "2x2", "1x4"])
def test_any_mesh_agrees_with_one_device(mesh, jobs, on_one_device, cli, tmp_path):
    for name, command in jobs.commands(tmp_path, mesh).items():
        cli(*command)
        assert_agree(name, on_one_device, tmp_path)


@pytest.mark.parametrize(("mesh", "scheme"), [("4x1", ""), ("1x4", "file://")])
def test_two_hosts_agree_with_one_device(mesh, scheme, jobs, on_one_device, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGDIMS_CACHE", str(tmp_path / "cache"))
    commands = jobs.commands(f"{scheme}{tmp_path}", mesh)
    if mesh == "1x4":  # the others add nothing to these where one copy spans both hosts
        commands = {name: commands[name] for name in ("generate", "finetune")}
    statuses, logs = on_hosts(commands.values(), tmp_path)
    assert statuses == [int("find" in commands)] * 2, logs  # as no control works
    for name in commands:
        assert_agree(name, on_one_device, tmp_path)
    assert [f"{scheme}{tmp_path}/generate holds 100" in log for log in logs] == [True, False]
    # Next time the first host would load these, the other would compile, and both would hang.
    assert not list(tmp_path.glob("cache/compiled/*"))
    assert not list((tmp_path / "scratch").glob("langdims-*"))


@pytest.mark.parametrize(
    ("name", "victim", "scheme", "mesh"),
    [
        ("generate", 0, "", "2x2"),
        ("generate", 1, "file://", "4x1"),
        ("sweep", 1, "", "2x2"),
        ("sweep", 0, "file://", "4x1"),
    ],
)
def test_a_job_resumes_on_one_process_after_either_of_two_is_killed(
    name, victim, scheme, mesh, jobs, on_one_device, cli, tmp_path, monkeypatch
):
    out, rows = tmp_path / "out", random.Random(f"{name}{victim}").randint(2, 10)
    command = jobs.commands(f"{scheme}{out}", mesh)[name]
    death = "store.journal.Journal.add", str(rows)
    # With small batches, each process gets at least a piece.
    statuses, logs = on_hosts([[*command, "--batch_size=8"]], tmp_path, victim, death)
    assert statuses[victim] == -signal.SIGKILL, logs
    kept = sum(part.read_bytes().count(b"\n") for part in out.rglob("*.parts/*.jsonl"))
    assert kept >= rows or scheme  # a bucket lags
    made, collect = [], TextScheduler._collect
    monkeypatch.setattr(
        TextScheduler, "_collect", lambda *x: (made.append(y) or y for y in collect(*x))
    )
    cli(*command, "--mesh=1x1")
    assert_agree(name, on_one_device, out)
    assert len(made) + kept == {"generate": 100, "sweep": SWEEP_ROWS}[name]
    assert not list(out.rglob("*.parts/*"))


def test_copies_that_span_hosts_share_the_work(jobs, on_one_device, tmp_path):
    commands = jobs.commands(f"file://{tmp_path}", "2x2")
    names = "sweep", "embed"
    statuses, logs = on_hosts([commands[name] for name in names], tmp_path, extra=[()] * 4)
    assert statuses == [0] * 4, logs
    for name in names:
        assert_agree(name, on_one_device, tmp_path)
    assert not list(tmp_path.rglob("*.parts/**/*.*"))


def test_two_processes_resume_what_one_left(jobs, on_one_device, tmp_path):
    shutil.copytree(on_one_device / "sweep", tmp_path / "sweep")
    journal = tmp_path / "sweep/generations.jsonl"
    kept = random.Random(0).sample(lines(journal), len(lines(journal)) // 2)
    journal.write_text("\n".join([*kept, '{"cut": "sho']), "utf-8")
    statuses, logs = on_hosts([jobs.commands(tmp_path, "2x2")["sweep"]], tmp_path)
    assert statuses == [0, 0] and lines(journal)[: len(kept)] == kept, logs
    assert_agree("sweep", on_one_device, tmp_path)


def test_sigterm_saves_a_checkpoint_and_ends_training(
    jobs, on_one_device, cli, tmp_path, monkeypatch
):
    command, put = jobs.commands(tmp_path, "1x1")["finetune"], Optimiser.put
    usual = signal.signal(signal.SIGTERM, main._terminate)
    with monkeypatch.context() as patch:
        patch.setattr(Optimiser, "put", lambda *x: signal.raise_signal(signal.SIGTERM) or put(*x))
        status = main.run([*command, "--checkpoint_seconds=1000"])
    assert (status, signal.signal(signal.SIGTERM, usual)) == (143, main._terminate)
    assert [path.name for path in (tmp_path / "finetune/checkpoints").iterdir()] == ["1"]
    cli(*command)
    assert_agree("finetune", on_one_device, tmp_path)


def test_training_in_a_bucket_resumes_after_an_error(jobs, cli, refused, tmp_path, monkeypatch):
    command, save = jobs.commands(f"file://{tmp_path}", "1x1")["finetune"], Checkpoints.save

    def fail(*arguments):
        save(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", fail)
        assert "Out of memory" in refused(*command)
    monkeypatch.setattr(Trainee, "load", None)  # only the checkpoint can supply the weights
    assert cli(*command)["n"] > 0


def test_training_resumes_on_other_devices_after_a_follower_is_killed(
    jobs, on_one_device, cli, tmp_path, monkeypatch
):
    command = jobs.commands(f"file://{tmp_path}", "1x4")["finetune"]
    statuses, logs = on_hosts(
        [command], tmp_path, 1, ("finetune.checkpoints.Checkpoints.save", "2")
    )
    assert statuses[1] == -signal.SIGKILL, logs
    assert not (tmp_path / "finetune/model").exists()
    monkeypatch.setattr(Trainee, "load", None)  # only the checkpoint can supply the weights
    cli(*command, "--mesh=1x1")
    assert_agree("finetune", on_one_device, tmp_path)


def test_hosts_that_differ_are_refused(jobs, tmp_path):
    command = jobs.commands(tmp_path, "2x2")["generate"]
    for flag, message in {
        "--template=Say {source}": "The hosts differ in their prompts",
        f"--out={tmp_path}/elsewhere/generate": "Not every host sees",
    }.items():
        statuses, logs = on_hosts([command], tmp_path, extra=((), [flag]))
        assert statuses == [2, 2] and all(message in log for log in logs), logs
