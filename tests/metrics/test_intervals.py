import numpy as np
import pytest
import sacrebleu
import scipy.stats

from langdims_jax.metrics.intervals import Bootstrap
from langdims_jax.metrics.scores import Judge, pool
from tests.helpers import ENGLISH, FRENCH


def rows(outputs):
    return [
        (source, np.array(Judge("fr")(output, reference, source).counts))
        for output, reference, source in zip(outputs, FRENCH, ENGLISH, strict=False)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_chrf_from_counts_is_sacrebleus(seed):
    rng = np.random.default_rng(seed)
    outputs = [FRENCH[n][: rng.integers(4 if seed < 2 else 60)] for n in rng.integers(9, size=9)]
    expected = sacrebleu.corpus_chrf(outputs, [FRENCH[:9]]).score
    assert pool(Bootstrap(rows(outputs)).totals).chrf == pytest.approx(expected)


def test_the_interval_of_a_share_is_the_binomial_one_however_often_a_sentence_recurs():
    half = rows(FRENCH[:50] + ENGLISH[50:])
    value, low, high = Bootstrap(half).estimate("acc")
    assert (value, low, high) == pytest.approx((50, 50 - 9.8, 50 + 9.8), abs=1.3)
    assert Bootstrap(half * 3).estimate("acc") == pytest.approx((value, low, high))


def test_differences_are_paired():
    fewer, more = (Bootstrap(rows(FRENCH[:n] + ENGLISH[n:])) for n in (50, 58))
    value, low, high = more.lead_over(fewer, "acc")
    assert value == 8 and 2 <= low < high <= 14
    assert more.estimate("acc").low < fewer.estimate("acc").high


@pytest.mark.parametrize("successes", [0, 4])
def test_four_outputs_that_agree_leave_wilsons_doubt(successes):
    _, low, high = Bootstrap(rows((FRENCH if successes else ENGLISH)[:4])).estimate("acc")
    expected = scipy.stats.binomtest(successes, 4).proportion_ci(method="wilson")
    assert (low / 100, high / 100) == pytest.approx(expected, abs=1e-4)


def test_one_sentence_rules_nothing_out():
    assert Bootstrap(rows(FRENCH[:1])).estimate("chrf") == pytest.approx((100, 0, 100))
