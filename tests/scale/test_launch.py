"""The launch scripts, against stand-ins that record their arguments and pass commands on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
AWKWARD = '--template=it\'s "{source}" $(touch hit) `touch hit`; *\n\\n 雨'
STAND_IN = """#!{python}
import json, os, shutil, subprocess, sys
name, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
with open(os.environ["CALLS"], "a") as file:
    print(json.dumps([name, *arguments]), file=file)
if os.environ.get("FAIL") in (name, *arguments):
    sys.exit(3)
if name in ("sbatch", "srun"):
    first = next(n for n, word in enumerate(arguments) if not word.startswith("--"))
    sys.exit(subprocess.call(arguments[first:], env=os.environ | {{"SLURM_CPUS_PER_TASK": "4"}}))
if name == "gcloud" and arguments[3] == "scp":
    shutil.copy(arguments[4], os.path.join("worker", arguments[5].partition(":")[2]))
if name == "gcloud" and arguments[3] == "ssh":
    sys.exit(subprocess.call(["bash", "-c", arguments[6].removeprefix("--command=")], cwd="worker"))
if name == "python3" and "venv" in arguments:
    os.makedirs(".venv/bin")
    shutil.copy(sys.argv[0], ".venv/bin/langdims")
"""


@pytest.fixture
def launch(tmp_path):
    for folder in ("bin", "worker"):
        (tmp_path / folder).mkdir()
    for name in ("gcloud", "sbatch", "srun", "langdims", "python3"):
        (tmp_path / "bin" / name).write_text(STAND_IN.format(python=sys.executable))
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "my job.flags").write_text("--langs=fr")
    calls = tmp_path / "calls"

    def run(script, *arguments, **settings):
        calls.write_text("")
        own = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CALLS": str(calls)}
        done = subprocess.run(
            [LAUNCH / script, *arguments],
            cwd=tmp_path,
            env=own | {"TPU": "pod", "ZONE": "z"} | settings,
            capture_output=True,
            text=True,
        )
        assert not list(tmp_path.rglob("hit"))
        return done, [json.loads(line) for line in calls.read_text().splitlines()]

    return run


JOB = "find", "my job.flags", "--out=gs://b/x", AWKWARD


def actions(calls):
    return [call[4] for call in calls if call[0] == "gcloud"]


def test_a_pod_is_made_used_and_deleted(launch, tmp_path):
    done, calls = launch("tpu.sh", "all", *JOB, PROJECT="a b", SPOT="1", HF_TOKEN="secret")
    assert done.returncode == 0, done.stderr
    assert actions(calls) == ["create", "scp", "ssh", "scp", "ssh", "delete"]
    assert {"--spot", "--zone=z", "--project=a b"} <= set(calls[0])
    assert calls[-2] == ["langdims", "find", "--flagfile=../job.flags", *JOB[2:], "--distributed"]
    assert any(".[tpu,pytorch]" in call for call in calls)
    assert (tmp_path / "worker/langdims/.python-version").exists()
    assert (tmp_path / "worker/job.flags").read_text() == "--langs=fr"
    assert (tmp_path / "worker/langdims/token").read_text() == "secret" not in json.dumps(calls)
    assert (tmp_path / "worker/langdims/langdims_jax/data/sample/fr.txt").exists()


def test_only_a_pod_that_was_made_is_deleted_after_a_failure(launch):
    done, calls = launch("tpu.sh", "all", *JOB, FAIL="langdims")
    assert (done.returncode, actions(calls)[-1]) == (3, "delete")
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
        (("tpu.sh", "all", *JOB), "gcloud compute tpus tpu-vm delete pod"),
        (("slurm.sh", "find"), "sbatch --job-name"),
        (("gpu.sh", "find"), "langdims find"),
        (("gpu_checks.sh",), "benchmarks/finetune.py"),
    ],
)
def test_a_dry_run_only_prints(launch, arguments, shown):
    done, calls = launch(arguments[0], "--dry_run", *arguments[1:])
    assert (done.returncode, calls) == (0, []) and shown in done.stdout
