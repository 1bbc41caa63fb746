import json
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "experiments/benchmarks"


def test_large_models_compile_sharded_and_lower_for_a_tpu():
    jobs = "--jobs=llama-2-13b:1x8,llama-2-70b:1x32,mt5-base:1x8"
    output = subprocess.check_output([sys.executable, BENCHMARKS / "scale.py", jobs])
    small, large, t5 = map(json.loads, output.splitlines())
    assert small["weights"] < 1.01 * 26.04e9 / 8 and large["weights"] < 1.01 * 138e9 / 32
    for step in (small, large):
        moved = [step.get(kind, 0) for kind in ("all-gather", "all-to-all", "collective-permute")]
        assert 0 < max(moved) < step["smallest_matrix"] / 10
        assert step["all-reduce"] <= 64 * 8192  # states, and no logits
    assert t5["weights"] + t5["moments"] < 1.01 * 12 * 582.5e6 / 8


def test_the_scheduler_wastes_little_at_an_accelerators_sizes():
    output = subprocess.check_output([sys.executable, BENCHMARKS / "schedule.py"])
    jobs = list(map(json.loads, output.splitlines()))
    assert len(jobs) == 5
    assert all(1 <= job["tokens_paid_per_real"] <= 1.15 for job in jobs)
    assert all(1 <= job["keys_read_per_live"] <= 1.3 for job in jobs)
