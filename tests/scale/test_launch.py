"""The launch scripts, against stand-ins that record their arguments and pass commands on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
AWKWARD = '--template=it\'s "{source}" $(touch hit) `touch hit`; *\n\\n 雨'


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "bin").mkdir()
    stand_in = f"#!{sys.executable} -S\n{Path(__file__).with_name('stand_in.py').read_text()}"
    for name in ("gcloud", "sbatch", "srun", "langdims", "python3", "sudo"):
        (tmp_path / "bin" / name).write_text(stand_in)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "my job.flags").write_text("--langs=fr")
    calls = tmp_path / "calls"

    def run(script, *arguments, **settings):
        calls.write_text("")
        own = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CALLS": str(calls)}
        done = subprocess.run(
            [LAUNCH / script, *arguments],
            cwd=tmp_path,
            env=own | {"TPU": "pod", "ZONE": "z", "POLL_SECONDS": "0.02"} | settings,
            capture_output=True,
            text=True,
        )
        assert not list(tmp_path.rglob("hit"))
        return done, [json.loads(line) for line in calls.read_text().splitlines()]

    return run


JOB = "find", "my job.flags", "--out=gs://b/x", AWKWARD


def actions(calls):
    return [call[4] for call in calls if call[0] == "gcloud" and call[4] in ("create", "delete")]


def jobs(calls):
    return [call for call in calls if call[0] == "langdims"]


def test_a_pod_is_made_used_and_deleted(launch, tmp_path):
    done, calls = launch("tpu.sh", "all", *JOB, PROJECT="a b", SPOT="1", HF_TOKEN="secret")
    assert done.returncode == 0 and "the job's output" in done.stdout, done.stderr
    assert actions(calls) == ["create", "delete"] and calls[-1][4] == "delete"
    assert {"queued-resources", "--spot", "--zone=z", "--project=a b"} <= set(calls[0])
    command = ["langdims", "find", "--flagfile=../job.flags", *JOB[2:], "--distributed"]
    assert jobs(calls) == [command] * 2
    assert any(".[tpu,pytorch]" in call for call in calls)
    assert any(call[:4] == ["sudo", "mount", "-t", "tmpfs"] for call in calls)
    worker = tmp_path / "pod1/worker1"
    assert (worker / "langdims/.python-version").exists()
    assert (worker / "job.flags").read_text() == "--langs=fr"
    assert (worker / "langdims/token").read_text() == "secret" not in json.dumps(calls)
    assert (worker / "langdims/langdims_jax/data/sample/fr.txt").exists()


def test_dropped_connections_end_with_one_finished_job(launch, tmp_path):
    done, calls = launch("tpu.sh", "all", *JOB, DROP="1")
    assert (done.returncode, actions(calls)) == (0, ["create", "delete"]), done.stderr
    assert len(jobs(calls)) == len(list(tmp_path.glob("pod1/*/langdims/finished"))) == 2


def test_a_preemption_ends_with_one_finished_job(launch, tmp_path):
    done, calls = launch("tpu.sh", "all", *JOB, PREEMPT="1")
    assert (done.returncode, actions(calls)) == (0, ["create", "delete"] * 2), done.stderr
    finished = tmp_path.glob("pod*/*/langdims/finished")
    assert [path.parents[2].name for path in finished] == ["pod2"] * 2


def test_a_pod_that_cannot_be_reached_keeps_its_job(launch):
    done, calls = launch("tpu.sh", "all", *JOB, CUT_OFF="1", POLL_SECONDS="0")
    assert (done.returncode, actions(calls)) == (75, ["create"])
    assert launch("tpu.sh", "status")[0].stdout.count("ended 0") == 2
    assert launch("tpu.sh", "logs")[0].stdout.count("the job's output") == 2


def test_only_a_pod_that_was_made_is_deleted_after_a_failure(launch):
    for fault in ("langdims", "pip"):
        done, calls = launch("tpu.sh", "all", *JOB, FAIL=fault)
        assert (done.returncode, actions(calls)) == (3, ["create", "delete"])
        assert len(jobs(calls)) == 2 * (fault == "langdims")
    assert actions(launch("tpu.sh", "all", *JOB, FAIL="create")[1]) == ["create"]
    done, calls = launch("tpu.sh", "all", *JOB, "--out=on/the/pod")
    assert (done.returncode, calls) == (2, []) and "gs://" in done.stderr


def test_slurm_gets_a_task_for_each_gpu(launch):
    _, (sbatch, srun, command) = launch("slurm.sh", "find", AWKWARD, NODES="2", GPUS_PER_NODE="4")
    assert {"--nodes=2", "--gpus-per-node=4", "--ntasks-per-node=4"} <= set(sbatch)
    assert "--kill-on-bad-exit=1" in srun
    assert command == ["langdims", "find", AWKWARD, "--distributed"]


def test_one_machine_gets_the_flags_as_they_are(launch):
    assert launch("gpu.sh", "find", AWKWARD, GPUS="0,1")[1] == [["langdims", "find", AWKWARD]]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (("tpu.sh", "all", *JOB), "gcloud compute tpus queued-resources delete pod"),
        (("slurm.sh", "find"), "sbatch --job-name"),
        (("gpu.sh", "find"), "langdims find"),
        (("gpu_checks.sh",), "benchmarks/finetune.py"),
    ],
)
def test_a_dry_run_only_prints(launch, arguments, shown):
    done, calls = launch(arguments[0], "--dry_run", *arguments[1:])
    assert (done.returncode, calls) == (0, []) and shown in done.stdout
