"""Copies run free: none waits for another, or for whoever uses the results."""

import threading
import time

import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.hardware import hosts
from langdims_jax.runtime.replicas import SharedJob
from langdims_jax.runtime.states import embedding
from langdims_jax.steering.measure import measurements
from langdims_jax.steering.search.choosing import Bracket
from langdims_jax.steering.search.grid import Cell
from tests.helpers import ENGLISH


@pytest.fixture
def model(tiny_folder):
    return ld.LanguageModel(tiny_folder, "float32", mesh="4x1")


def pieces(copy):
    return iter(copy.take, None)


def test_a_stuck_copy_and_a_stuck_reader_delay_nobody(model):
    others_are_done, done = threading.Event(), threading.Barrier(3)

    def work(copy):
        for number in pieces(copy):
            if number == 0:
                assert others_are_done.wait(20)
                yield number
                return
            yield number
        done.wait(20)
        others_are_done.set()

    results = SharedJob(model, 100, 1600).run(work)
    first = next(results)
    assert others_are_done.wait(20) and sorted([first, *results]) == list(range(100))


@pytest.mark.parametrize("failing", ["copy", "reader"])
def test_a_failure_stops_every_copy(model, failing):
    taken, threads = [], threading.active_count()

    def work(copy):
        for number in pieces(copy):
            taken.append(number)
            time.sleep(0.001)
            if (failing, number) == ("copy", 5):
                raise ld.InputError("no")
            yield number

    with pytest.raises(ld.InputError, match="no"):
        for number in SharedJob(model, 10**6, 10**7).run(work, backlog=1):
            if (failing, number) == ("reader", 5):
                raise ld.InputError("no")
    assert len(taken) < 1000 and threading.active_count() == threads


def test_measurements_run_side_by_side(model, monkeypatch):
    meetings, measure = [threading.Barrier(2)] * 2, measurements.measure

    def meeting(*arguments):
        if meetings:
            meetings.pop().wait(60)
        return measure(*arguments)

    monkeypatch.setattr(measurements, "measure", meeting)
    control = ld.find_control(model, "sample", ["fr", "ja"], ld.Recipe("paper", layer=2, alpha=1))
    assert list(control.languages) == ["fr", "ja"] and not meetings


def test_batches_of_vectors_land_in_their_rows(bert, tmp_path, monkeypatch):
    expected = ld.embed(ld.load_encoder(bert, dtype="float32", mesh=1), ENGLISH)
    monkeypatch.setattr(embedding, "BATCH", 16)
    model = ld.load_encoder(bert, dtype="float32", mesh="2x1")
    path = ld.embed_corpus(model, "sample", tmp_path, ["en"])["en"]
    for found in (np.load(path), ld.embed(model, ENGLISH)):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_heats_choose_as_halving_round_by_round_does(seed):
    rng = np.random.default_rng(seed)
    count, examples = rng.integers(1, 16), rng.integers(1, 30)
    qualities = rng.integers(3, size=(count, examples))  # with many ties
    cells = [Cell("paper", None, "fr", layer) for layer in range(count)]
    (last,) = (bracket := Bracket(cells)).add_halving([(cells, examples)], adaptive=True)
    for number, heat in enumerate(bracket.heats):
        gains = [(x, qualities[x, n]) for x in bracket.entrants(number) for n in heat.numbers]
        bracket.decide(number, rng.permutation(gains).tolist())
    alive, seen = list(range(count)), {}
    for share, kept in ((0.2, 0.45), (0.45, 0.4), (1, 1)):
        seen |= dict.fromkeys(alive, size := int(np.ceil(share * examples)))
        alive.sort(key=lambda cell: -qualities[cell, :size].mean())
        alive = alive[: int(np.ceil(kept * len(alive)))]
    assert bracket.winner(last).layer == alive[0]
    assert {cell.layer: size for cell, size in bracket.seen().items()} == seen


def test_the_coordinator_is_not_bound_to_an_address_that_only_its_machine_has(monkeypatch):
    known = {"node": "127.0.1.1", "localhost": "127.0.0.1", "peer": "10.0.0.2"}
    monkeypatch.setattr(hosts.socket, "gethostbyname", lambda name: known.get(name, name))
    given = ["node:1", "localhost:1", "peer:1", "127.0.0.1:1"]
    assert list(map(hosts._bind_address, given)) == [None, *given[1:]]
