import itertools

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.typology import batched
from langdims_jax.typology.svcca import chance_level
from tests.oracles import exact_correlations, reduced


def related(samples=400, widths=(96, 64), decay=0.95, seed=0, noise=0.5):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(samples, max(widths)))
    return [
        (shared[:, :width] + noise * rng.normal(size=(samples, width)))
        * decay ** np.arange(width)
        @ np.linalg.qr(rng.normal(size=(width, width)))[0]
        for width in widths
    ]


def one_massive_direction():
    """The hardest case for a Gram matrix: the kept directions hold a ten-thousandth of the top."""
    a, b = related(1000, (256, 256), 0.998)
    top = np.random.default_rng(1).normal(size=(1000, 1))
    return a + 5.5 * top, b + 5 * top * np.sign(np.arange(256) % 2 - 0.5)


A, B = related()
CASES = {
    "plain": (A, B),
    "wide": related(100, (300, 200), 0.9),
    "rank deficient": (np.tile(A[:, :24], 4), B),
    "constant columns": (np.c_[A[:, :94], np.zeros(400), np.full(400, 0.1)], B),
    "one column": (A[:, :1], B),
    "unrelated": (A, related(seed=1)[1]),
    "massive direction": one_massive_direction(),
    "massive direction, wide": [np.tile(x, 4) for x in one_massive_direction()],
    "integers": ((100 * A).astype(int), B.astype(np.float16)),
}


@pytest.mark.parametrize("name", CASES)
def test_svcca_matches_float64(name):
    found, (expected, ranks) = ld.svcca(*CASES[name]), exact_correlations(*CASES[name])
    assert found.ranks == ranks
    assert abs(found.correlations - expected).max() < 1e-3
    assert found.mean == pytest.approx(expected.mean(), abs=1e-4)


@pytest.mark.parametrize("name", ["plain", "wide"])
def test_pwcca_and_cka_match_their_definitions(name):
    a, b = (x - x.mean(0) for x in CASES[name])
    first, second = (np.linalg.qr(reduced(x))[0] for x in (a, b))
    left, correlations, _ = np.linalg.svd(first.T @ second, full_matrices=False)
    weights = abs((first @ left).T @ a).sum(1)
    norm, found = np.linalg.norm, ld.svcca(a, b)
    assert found.pwcca == pytest.approx(weights @ correlations / weights.sum(), abs=1e-3)
    cka = norm(a.T @ b) ** 2 / norm(a.T @ a) / norm(b.T @ b)
    assert found.cka == ld.linear_cka(a, b) == pytest.approx(cka, abs=1e-5)


ROTATION = np.linalg.qr(np.random.default_rng(2).normal(size=(96, 96)))[0]


@pytest.mark.parametrize("changed", [A * 1e-6, A * 1e6, A * 1e-60, A + 1e8, A @ ROTATION])
def test_scale_shift_and_rotation_change_nothing(changed):
    assert ld.svcca(changed, B).mean == pytest.approx(ld.svcca(A, B).mean, abs=1e-5)
    assert ld.svcca(B, changed).mean == pytest.approx(ld.svcca(A, B).mean, abs=1e-5)
    same = ld.svcca(changed, A)
    assert 1 - 1e-5 < min(same.mean, same.cka) <= max(same.correlations) <= 1


@pytest.mark.parametrize("ranks", [(20, 20), (100, 100), (30, 150), (150, 140)])
def test_the_chance_level_is_what_noise_scores(ranks):
    rng = np.random.default_rng(0)
    draws = ([rng.normal(size=(200, rank)) for rank in ranks] for _ in range(5))
    scores = [exact_correlations(*pair, variance=1 - 1e-9)[0].mean() for pair in draws]
    assert chance_level(ranks, 200) == pytest.approx(np.mean(scores), abs=0.01)


def with_value(value):
    return np.where(np.arange(400)[:, None] == 6, value, A)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (A, B[:399], "400 rows.* 399"),
        (with_value(np.nan), B, "first matrix has NaN or infinity, first in row 7"),
        (B, with_value(np.inf), "second matrix has NaN"),
        (np.full((400, 3), 0.1), B, "is constant"),
        (A[0], B, "shape"),
        (A.astype(complex), B, "not real numbers"),
        (*related(50, (64, 64), 1), "above 0.8 × its 50 samples"),
    ],
)
def test_bad_matrices_are_refused(a, b, message):
    with pytest.raises(ld.InputError, match=message):
        ld.svcca(a, b)


def test_batched_scores_match_float64_on_one_device_and_on_four():
    rngs = map(np.random.default_rng, range(6))  # 15 pairs, and ranks in two sizes of program
    matrices = [
        (A + r.normal(size=A.shape) * n / 40) * 0.99 ** np.arange(96) for n, r in enumerate(rngs)
    ]
    one, four = (ld.svcca_matrix(matrices, devices=n) for n in (1, min(4, jax.device_count())))
    assert abs(one - four).max() < 1e-6
    assert (one == one.T).all()
    for first, second in itertools.combinations(range(6), 2):
        expected, _ = exact_correlations(matrices[first], matrices[second])
        assert one[first, second] == pytest.approx(expected.mean(), abs=1e-4)


@pytest.mark.parametrize("name", ["massive direction", "wide"])
def test_means_are_scored_across_batches_and_decomposed_once_in_each(name, monkeypatch):
    a, b = (x[:, :200] for x in CASES[name])
    matrices, sets = (
        [a, b, 3 * a[::-1], b + 7],
        [[(0, 2), (1,), (3,)], [(1,), (0, 2)], [(0,), (1, 2)]],
    )
    monkeypatch.setattr(batched, "_BANK_GROUPS", 3)
    assert [len(groups) for groups, _ in batched._batches(sets, 3)] == [3, 2]
    found = list(batched.Stack(matrices, "abcd", devices=1).compare(sets))
    assert [len(scores) for scores in found] == [3, 1]
    for pair, (score, ranks) in (found[0] | found[1]).items():
        means = (np.mean([matrices[n] for n in group], 0) for group in pair)
        expected, expected_ranks = exact_correlations(*means)
        assert ranks == expected_ranks
        assert score == pytest.approx(expected.mean(), abs=2e-4)


def test_the_command_reads_matrices_and_layers(cli, refused, tmp_path):
    a, b, layers, pickled = (str(tmp_path / f"{name}.npy") for name in "ablp")
    for path, array in {a: A, b: B, layers: [A[::-1], A], pickled: np.array([{}])}.items():
        np.save(path, array)
    result, (expected, ranks) = cli("svcca", a, b), exact_correlations(A, B)
    assert result["correlations"] == pytest.approx(expected, abs=1e-4)
    assert (result["mean"], result["ranks"]) == (pytest.approx(expected.mean(), abs=1e-5), [*ranks])
    assert cli("svcca", layers, b, "--layer=1") == result
    assert "choose a --layer" in refused("svcca", layers, b)
    assert "from 0 to 1" in refused("svcca", layers, layers, "--layer=0,2")
    assert "not a .npy array" in refused("svcca", a, pickled)
    assert "Give A.npy and B.npy" in refused("svcca", a)
    assert "variance" in refused("svcca", a, b, "--variance=99")


def test_the_accelerators_route_gives_the_same_scores(monkeypatch):
    matrices = [
        x[:999, :150] for x in (*CASES["massive direction"], related(1000, (256,), 0.97)[0])
    ]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    stack = batched.Stack(matrices, "abc", devices=1)
    stack._workers, stack._chunk = 1, 4  # a CPU cannot run two batched calls at once
    [scores] = stack.compare([batched.singles(3)])
    for ((first,), (second,)), (score, ranks) in scores.items():
        expected, expected_ranks = exact_correlations(matrices[first], matrices[second])
        assert (score, ranks) == (pytest.approx(expected.mean(), abs=1e-4), expected_ranks)


def test_matrices_with_samples_in_their_columns_are_refused(refused, tmp_path):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(20, 5000)) * 0.5 ** np.arange(20)[:, None] for _ in range(2))
    np.save(tmp_path / "a.npy", a), np.save(tmp_path / "b.npy", b)
    assert "look transposed" in refused("svcca", f"{tmp_path}/a.npy", f"{tmp_path}/b.npy")
    with pytest.raises(ld.InputError, match="look transposed"):
        ld.svcca_matrix([a, b])
    assert ld.svcca(a.T, b.T).mean < 0.1 and ld.svcca(a, b, rows_are_samples=True).mean > 0.9
