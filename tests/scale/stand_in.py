"""Stands for the programs that the launch scripts call, by the name that it is copied to.

A pod is a folder with two workers. The environment names the fault: FAIL, DROP, PREEMPT or CUT_OFF.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

name, arguments = Path(sys.argv[0]).name, sys.argv[1:]
CALLS = Path(os.environ["CALLS"])


def count(*words):
    return sum(set(words) <= set(json.loads(line)) for line in CALLS.read_text().splitlines())


def gcloud(action):
    pods = sorted(Path().glob("pod*"))
    if action == "create":
        for worker in ("worker0", "worker1"):
            Path(f"pod{len(pods) + 1}", worker).mkdir(parents=True)
        return 0
    workers, is_gone = sorted(pods[-1].glob("worker*")), (pods[-1] / "gone").exists()
    if action == "describe":
        print("SUSPENDED" if is_gone else "ACTIVE" if count("describe") > 1 else "PROVISIONING")
    elif action == "delete":
        return 0
    elif is_gone or ("CUT_OFF" in os.environ and count("langdims")):
        return 255
    for worker in workers if action == "scp" else ():
        for file in arguments[4 : arguments.index("pod:")]:
            shutil.copy(file, worker)
    if action == "ssh":
        command = ["bash", "-c", arguments[6].removeprefix("--command=")]
        if "DROP" in os.environ and count("ssh") % 3 < 2:
            # One worker's session is hung up, and gcloud tries it again in vain.
            for _ in range(2):
                hung_up = [*command[:2], f"{command[2]}; kill -HUP 0"]
                subprocess.call(hung_up, cwd=workers[0], start_new_session=True)
            return 255
        return max(subprocess.call(command, cwd=worker) for worker in workers)
    return 0


def job():
    time.sleep(0.3)
    if "PREEMPT" in os.environ and Path.cwd().parents[1].name == "pod1":
        (Path.cwd().parents[1] / "gone").touch()
        os.killpg(0, signal.SIGKILL)
    print("the job's output")
    Path("finished").touch(exist_ok=False)


with CALLS.open("a") as file:
    print(json.dumps([name, *arguments]), file=file)
if os.environ.get("FAIL") in (name, *arguments):
    sys.exit(3)
if name in ("sbatch", "srun"):
    first = next(n for n, word in enumerate(arguments) if not word.startswith("--"))
    sys.exit(subprocess.call(arguments[first:], env=os.environ | {"SLURM_CPUS_PER_TASK": "4"}))
if name == "gcloud":
    sys.exit(gcloud(arguments[3]))
if name == "python3" and "venv" in arguments:
    Path(".venv/bin").mkdir(parents=True)
    shutil.copy(sys.argv[0], ".venv/bin/langdims")
if name == "langdims" and "--flagfile=../job.flags" in arguments:
    job()
