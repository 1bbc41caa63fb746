"""SVCCA between many means of a stack of matrices: vmapped in chunks, and pmapped over devices.

Each mean is decomposed once into a bank of bases, and every pair then reads two of them.
"""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, so that it can be limited)
import threadpoolctl
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from langdims_jax.errors import InputError
from langdims_jax.hardware import devices as hardware
from langdims_jax.hardware import hosts
from langdims_jax.hardware.compilation import enable_compilation_cache
from langdims_jax.models.layers import contract
from langdims_jax.typology import svcca
from langdims_jax.typology.analysis import VARIANCE, require_variance
from langdims_jax.typology.design import Group

Pair = tuple[Group, Group]
Bank = Float[Array, "groups directions samples"]
_CPU_CHUNK, _ACCELERATOR_CHUNK = 4, 64
_BANK_GROUPS = 256  # on each device


class PairScore(NamedTuple):
    score: float
    ranks: tuple[int, int]


def pairs_of(groups: Iterable[Group]) -> list[Pair]:
    return list(itertools.combinations(sorted(groups), 2))


class Stack:
    """Centred matrices of one shape, with a copy on each device."""

    def __init__(
        self,
        matrices: Sequence[ArrayLike],
        names: Sequence[str],
        variance: float = VARIANCE,
        devices: int | None = None,
    ) -> None:
        require_variance(variance)
        enable_compilation_cache()
        self._names, self._variance = names, np.float32(variance)
        self._mesh = hardware.local_mesh(devices)
        self._bases, self._scores = _pmapped(tuple(self._mesh.local_devices))
        self._everywhere = hardware.replicated(self._mesh)
        self._matrices = self._upload(matrices)
        _, self.samples, width = self._matrices.shape
        self._basis_shape = min(self.samples, width), self.samples

        # A matrix in a chunk needs about six arrays of its own size.
        size, budget = 4 * self.samples * width, hardware.free_bytes(self._mesh) // self._mesh.size
        is_cpu = jax.default_backend() == "cpu"
        budget = min(budget // 4, 1 << 30) if is_cpu else budget // 4
        self._chunk = min(_CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK, budget // size // 6) or 1
        self._capacity = min(_BANK_GROUPS * self._mesh.size, budget // size)
        self._workers = max(1, (psutil.cpu_count(False) or 1) // self._mesh.size) if is_cpu else 2
        self._workers = min(self._workers, max(2, 4 * budget // (6 * size * self._chunk)))

    def compare(self, sets: Sequence[Sequence[Group]]) -> Iterator[dict[Pair, PairScore]]:
        """The scores of all pairs within each set, some sets at a time. Hosts share the sets."""
        own = np.array_split(np.arange(len(sets)), jax.process_count())[jax.process_index()]
        found = self._compare([sets[index] for index in own.tolist()])

        def take() -> list[list[list]]:
            return [
                [[list(a), list(b), score, *ranks] for (a, b), (score, ranks) in scores.items()]
                for scores in itertools.islice(found, 1)
            ]

        for rows in hosts.in_rounds(take):
            yield {(tuple(a), tuple(b)): PairScore(x, (m, n)) for a, b, x, m, n in rows}

    def _compare(self, sets: Sequence[Sequence[Group]]) -> Iterator[dict[Pair, PairScore]]:
        batches = list(_batches(sets, self._capacity))
        if not batches:
            return
        step = self._chunk * self._mesh.size
        rows = -(-max(len(groups) for groups, _ in batches) // step) * step
        bank = jnp.zeros((rows, *self._basis_shape), device=self._everywhere)
        for groups, pairs in batches:
            with self._threads() as run:
                bank, ranks = self._decompose(run, bank, groups)
                scores = self._correlate(run, bank, groups, ranks, pairs)
            yield scores

    def _upload(self, matrices: Sequence[ArrayLike]) -> Float[Array, "matrices samples width"]:
        first = svcca.centre(matrices[0], self._names[0])
        scale = abs(first).max()  # one for all, since they are averaged

        def prepare(matrix: ArrayLike, name: str) -> np.ndarray:
            centred = svcca.centre(matrix, name)
            if centred.shape != first.shape:
                raise InputError(
                    f"{name} has the shape {centred.shape}, but {self._names[0]} has {first.shape}."
                )
            return (centred / scale).astype(np.float32)[None]

        stack = jnp.zeros((len(matrices), *first.shape), device=self._everywhere)
        with concurrent.futures.ThreadPoolExecutor(min(8, psutil.cpu_count() or 1)) as pool:
            for index, matrix in enumerate(pool.map(prepare, matrices, self._names)):
                stack = _store(stack, matrix, index)
        return stack

    @contextlib.contextmanager
    def _threads(self) -> Iterator[Callable]:
        """LAPACK gains nothing from a second core, so on a CPU each core takes its own chunk."""
        pool = concurrent.futures.ThreadPoolExecutor(self._workers)
        with threadpoolctl.threadpool_limits(1, "blas"):
            try:
                yield pool.map
            finally:
                pool.shutdown(cancel_futures=True)

    def _in_chunks(self, rows: np.ndarray) -> np.ndarray:
        """As (calls, devices, chunk, ...), filled up with copies of the last row."""
        missing = -len(rows) % (self._mesh.size * self._chunk)
        filled = np.concatenate([rows, rows[-1:].repeat(missing, 0)])
        return filled.reshape(-1, self._mesh.size, self._chunk, *rows.shape[1:])

    def _decompose(
        self, run: Callable, bank: Bank, groups: Sequence[Group]
    ) -> tuple[Bank, Int[np.ndarray, " groups"]]:
        weights = np.zeros((len(groups), len(self._matrices)), np.float32)
        for row, group in enumerate(groups):
            weights[row, group] = 1 / len(group)

        def decompose(chunk: np.ndarray) -> tuple[Array, np.ndarray]:
            bases, ranks = self._bases(self._matrices, chunk, self._variance)
            return bases, np.asarray(ranks).ravel()

        ranks: list[int] = []
        for bases, found in run(decompose, self._in_chunks(weights)):
            bank = _store(bank, jax.device_put(bases, self._everywhere), len(ranks))
            for group, rank in zip(groups[len(ranks) :], found, strict=False):
                svcca.require_enough_samples(self._describe(group), rank, self.samples)
            ranks += found.tolist()
        return bank, np.array(ranks)

    def _correlate(
        self,
        run: Callable,
        bank: Bank,
        groups: Sequence[Group],
        ranks: Int[np.ndarray, " groups"],
        pairs: Sequence[Pair],
    ) -> dict[Pair, PairScore]:
        row = {group: index for index, group in enumerate(groups)}
        # The smaller rank goes first, and like ranks go together, so that little is padding.
        rows = np.array([sorted(map(row.__getitem__, p), key=ranks.__getitem__) for p in pairs])
        order = np.lexsort(np.vectorize(svcca.padded_rank)(ranks)[rows].T[::-1])

        def correlate(chunk: np.ndarray) -> np.ndarray:
            sizes = tuple(map(svcca.padded_rank, ranks[chunk].max((0, 1)).tolist()))
            return np.asarray(self._scores(bank, chunk, ranks[chunk[..., 0]], sizes)).ravel()

        scores = np.concatenate(list(run(correlate, self._in_chunks(rows[order]))))
        return {
            pairs[index]: PairScore(score, tuple(int(ranks[row[group]]) for group in pairs[index]))  # type: ignore[arg-type]
            for index, score in zip(order, scores.tolist(), strict=False)
        }

    def _describe(self, group: Group) -> str:
        names = [self._names[index] for index in group]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return names[0] if len(names) == 1 else f"The mean of {', '.join(names[:3])}{more}"


def svcca_matrix(
    matrices: Sequence[ArrayLike],
    variance: float = VARIANCE,
    *,
    devices: int | None = None,
    rows_are_samples: bool = False,
) -> Float[np.ndarray, "matrices matrices"]:
    """The SVCCA score of every two matrices, which have one shape (samples, width).

    Args:
        devices: how many devices share the work. By default, all.
        rows_are_samples: as for `svcca`.
    """
    if len(matrices) < 2:
        raise InputError("Give at least two matrices.")
    if not rows_are_samples:
        svcca.require_upright(*map(np.shape, matrices[:2]))
    names = [f"Matrix {number + 1}" for number in range(len(matrices))]
    [scores] = Stack(matrices, names, variance, devices).compare([singles(len(matrices))])
    return as_matrix(scores, len(matrices))


def singles(count: int) -> list[Group]:
    return [(index,) for index in range(count)]


def as_matrix(scores: dict[Pair, PairScore], count: int) -> Float[np.ndarray, "count count"]:
    matrix = np.eye(count)
    for first, second in pairs_of(singles(count)):
        matrix[first, second] = matrix[second, first] = scores[first, second].score
    return matrix


def _batches(
    sets: Sequence[Sequence[Group]], capacity: int
) -> Iterator[tuple[list[Group], list[Pair]]]:
    """Runs of sets whose groups fit the bank. A set is never split, however large."""
    groups: dict[Group, None] = {}
    pairs: dict[Pair, None] = {}
    for each in sets:
        if groups and len(groups) + sum(group not in groups for group in each) > capacity:
            yield list(groups), list(pairs)
            groups, pairs = {}, {}
        groups |= dict.fromkeys(each)
        pairs |= dict.fromkeys(pairs_of(each))
    if pairs:
        yield list(groups), list(pairs)


def _over_chunk(function: Callable, *arrays: Array) -> Any:
    if jax.default_backend() == "cpu":
        # Batched LAPACK calls wait on XLA's thread pool, and deadlock when several run at once.
        return jax.lax.map(lambda row: function(*row), arrays)
    return jax.vmap(function)(*arrays)


@functools.cache
def _pmapped(devices: tuple[jax.Device, ...]) -> tuple[Callable, Callable]:
    """Unless it is given devices, `pmap` spans every host."""
    pmap = functools.partial(jax.pmap, devices=devices)
    return (
        pmap(_bases, in_axes=(None, 0, None)),
        pmap(_scores, in_axes=(None, 0, 0), static_broadcasted_argnums=3),
    )


def _bases(
    matrices: Float[Array, "matrices samples width"],
    weights: Float[Array, "chunk matrices"],
    variance: Float[Array, ""],
) -> tuple[Bank, Int[Array, " chunk"]]:
    means = contract("gm,mnd->gnd", weights, matrices)
    return _over_chunk(lambda mean: svcca.principal_basis(mean, variance), means)


def _scores(
    bank: Bank, pairs: Int[Array, "chunk 2"], ranks: Int[Array, " chunk"], sizes: tuple[int, int]
) -> Float[Array, " chunk"]:
    def score(pair: Int[Array, " 2"], rank: Int[Array, ""]) -> Float[Array, ""]:
        first, second = (bank[pair[side], : sizes[side]] for side in (0, 1))
        correlations = svcca.canonical_correlations(first, second)
        return jnp.mean(correlations, where=jnp.arange(len(correlations)) < rank)

    return _over_chunk(score, pairs, ranks)


@functools.partial(jax.jit, donate_argnums=0)
def _store(stack: Array, rows: Array, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, rows.reshape(-1, *stack.shape[1:]), start, 0)
