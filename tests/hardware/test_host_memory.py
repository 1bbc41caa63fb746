import pytest

from langdims_jax.hardware import host_memory


@pytest.mark.parametrize(
    ("line", "folder", "limit", "none", "used"),
    [
        ("0::/job/step", "", "memory.max", "max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", str(2**63 - 4096), "total_rss"),
    ],
)
def test_the_tightest_limit_of_any_group_counts(
    tmp_path, monkeypatch, line, folder, limit, none, used
):
    (tmp_path / "own").write_text(f"2:cpu:/\n{line}\n")
    (step := tmp_path / folder / "job/step").mkdir(parents=True)
    (step / limit).write_text(none)
    (step.parent / limit).write_text("5000\n")
    (step.parent / "memory.stat").write_text(f"file 3000\n{used} 1200\n")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "own")
    assert (host_memory.total_bytes(), host_memory.available_bytes()) == (5000, 3800)
