import json
import subprocess
import sys
from pathlib import Path


def test_large_models_compile_sharded_and_lower_for_a_tpu():
    script = Path(__file__).parents[2] / "experiments/benchmarks/scale.py"
    jobs = "--jobs=llama-2-13b:1x8,llama-2-70b:1x32,mt5-base:1x8"
    output = subprocess.check_output([sys.executable, script, jobs])
    small, large, t5 = map(json.loads, output.splitlines())
    assert small["weights"] < 1.01 * 26.04e9 / 8 and large["weights"] < 1.01 * 138e9 / 32
    for step in (small, large):
        moved = [step.get(kind, 0) for kind in ("all-gather", "all-to-all", "collective-permute")]
        assert 0 < max(moved) < step["smallest_matrix"] / 10
        assert step["all-reduce"] <= 64 * 8192  # states, and no logits
    assert t5["weights"] + t5["moments"] < 1.01 * 12 * 582.5e6 / 8
