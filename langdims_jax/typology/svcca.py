"""SVCCA (Raghu et al. 2017) of two matrices whose rows are the same samples, with PWCCA and CKA.

CCA of two subspaces gives the cosines of the angles between them. So each matrix is reduced once to
an orthonormal basis, and a pair costs one small product and its singular values.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from langdims_jax.errors import InputError
from langdims_jax.models.layers import contract
from langdims_jax.typology.analysis import VARIANCE, require_variance

# Past this share of the samples, unrelated noise scores near 1.
HIGHEST_RANK = 0.8
# A float32 Gram matrix blurs the directions that have less than this of the top one's variance.
_FAINT = 3e-4
_WIDEST = 10  # columns for each row
_NAMES = ("The first matrix", "The second matrix")
Centred = Float[Array, "samples width"]
Basis = Float[Array, "directions samples"]  # orthonormal rows, and zeros past the rank


class TooFewSamples(InputError):
    """A matrix keeps so many directions that any other would match them."""


@dataclasses.dataclass(frozen=True)
class Similarity:
    """How alike two matrices are. `mean` is the SVCCA score, and `chance` that of noise."""

    mean: float  # the SVCCA score, from 0 to 1
    correlations: Float[np.ndarray, " smaller_rank"]  # from the highest down
    ranks: tuple[int, int]
    chance: float  # the score of independent noise at these ranks
    pwcca: float  # weighted by how much of the first matrix each correlation accounts for
    cka: float


def svcca(
    a: ArrayLike,
    b: ArrayLike,
    variance: float = VARIANCE,
    *,
    names: Sequence[str] = _NAMES,
    rows_are_samples: bool = False,
) -> Similarity:
    """Compares two matrices of shape (samples, width). Their widths may differ.

    Args:
        variance: the share of each matrix's variance that its kept directions hold.
        names: what messages call the two.
        rows_are_samples: vouch for that, where the matrices are so wide that they seem transposed.
    """
    require_variance(variance)
    if not rows_are_samples:
        require_upright(np.shape(a), np.shape(b))
    first, second = _centred_pair(a, b, names)
    reduced = [_principal_basis(x, variance) for x in (first, second)]
    ranks = int(reduced[0][1]), int(reduced[1][1])
    for name, rank in zip(names, ranks, strict=True):
        require_enough_samples(name, rank, len(first))
    bases = (basis[: padded_rank(rank)] for (basis, _), rank in zip(reduced, ranks, strict=True))
    correlations, weights = (np.asarray(x)[: min(ranks)] for x in _weighted(first, *bases))
    return Similarity(
        mean=float(correlations.mean()),
        correlations=correlations,
        ranks=ranks,
        chance=chance_level(ranks, len(first)),
        pwcca=float(np.average(correlations, weights=weights)),
        cka=_cka(first, second),
    )


def linear_cka(a: ArrayLike, b: ArrayLike) -> float:
    """Linear CKA (Kornblith et al. 2019), which needs no more samples than directions."""
    return _cka(*_centred_pair(a, b, _NAMES))


def principal_basis(x: Centred, variance: float | Array) -> tuple[Basis, Int[Array, ""]]:
    """The fewest left singular vectors that hold `variance`, and their number.

    They come from the smaller Gram matrix, since `eigh` is several times as fast as an SVD and is
    batched on a GPU.
    """
    is_tall = x.shape[0] > x.shape[1]
    tall = x if is_tall else x.T
    energies, axes = _principal_axes(tall)
    held = jnp.cumsum(energies)
    rank = 1 + jnp.sum(held[:-1] < variance * held[-1])
    top, last = energies[0], energies[rank - 1]

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Shrinking the massive directions keeps them in front, and lets float32 see the others.
        ceiling = jnp.sqrt(top) * jnp.sqrt(last)
        shrunk = state[1] * jnp.sqrt(ceiling / jnp.maximum(energies, ceiling))[:, None]
        _, turn = _principal_axes(contract("nd,kd->nk", tall, shrunk))
        return jnp.array(False), contract("ij,jd->id", turn, shrunk if is_tall else state[1])

    # A loop, since under vmap a conditional would always run.
    _, basis = jax.lax.while_loop(lambda state: state[0], refine, (last < _FAINT * top, axes))
    if is_tall:
        basis = contract("kd,nd->kn", basis, x)
        basis *= jax.lax.rsqrt(jnp.sum(basis * basis, axis=1, keepdims=True))
    return jnp.where(jnp.arange(len(basis))[:, None] < rank, basis, 0), rank


def _principal_axes(x: Float[Array, "rows d"]) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """Squared singular values from the highest down, and the right singular vectors as rows."""
    energies, vectors = jnp.linalg.eigh(_gram(x), symmetrize_input=False)
    return energies[::-1], vectors.T[::-1]


def canonical_correlations(first: Basis, second: Basis) -> Float[Array, " directions"]:
    """From the highest down. Those past the smaller rank are not meaningful."""
    cosines = contract("in,jn->ij", first, second)
    if jax.default_backend() == "cpu":
        return jnp.minimum(jnp.linalg.svd(cosines, compute_uv=False), 1)
    # A GPU runs SVDs one at a time.
    squares = jnp.linalg.eigvalsh(_gram(cosines.T), symmetrize_input=False)
    return jnp.sqrt(jnp.clip(squares[::-1], 0, 1))


def padded_rank(rank: int) -> int:
    """Ranks depend on the data, so programs are compiled for a few sizes and the rest is zero."""
    grain = 64 if jax.default_backend() == "cpu" else 128
    return -(-rank // grain) * grain


def centre(x: ArrayLike, name: str) -> Float[np.ndarray, "samples width"]:
    """A new array: float32 for float32, and else float64."""
    array = np.asarray(x)
    if array.ndim != 2 or array.shape[0] < 2 or not array.size:
        raise InputError(f"{name} has the shape {array.shape}; it must be (samples, width).")
    if not np.can_cast(array.dtype, np.float64):
        raise InputError(f"{name} holds {array.dtype}, not real numbers.")
    if not np.isfinite(array).all():
        row = np.flatnonzero(~np.isfinite(array).all(1))[0]
        raise InputError(f"{name} has NaN or infinity, first in row {row + 1}.")
    # Taking a row away first loses nothing under a large shift, and zeroes a constant column.
    array = np.subtract(array, array[0], dtype=np.float32 if array.dtype == "f4" else np.float64)
    if not array.any():
        raise InputError(f"{name} is constant: all its rows are the same.")
    array -= array.mean(0, dtype=np.float64).astype(array.dtype)
    return array


def require_upright(first: tuple[int, ...], second: tuple[int, ...]) -> None:
    """google/svcca takes (neurons, samples), and in that layout unrelated data can score near 1."""
    if len(first) == len(second) == 2 and first[1] == second[1] > _WIDEST * max(
        first[0], second[0]
    ):
        raise InputError(
            f"The shapes {first} and {second} look transposed: each row must be a sample, and each "
            "column a dimension. Transpose them, or if that is so already, give rows_are_samples."
        )


def require_enough_samples(name: str, rank: int, samples: int) -> None:
    if rank > HIGHEST_RANK * samples:
        raise TooFewSamples(
            f"{name} keeps a rank of {rank}, above {HIGHEST_RANK} × its {samples} samples, where "
            "even noise scores near 1. Use more samples, or keep less of the variance. Each row "
            "must be a sample; if each column is one, transpose the matrix."
        )


def chance_level(ranks: Sequence[int], samples: int) -> float:
    """The mean canonical correlation of two random subspaces, by Wachter's (1980) law."""
    a, b = sorted(rank / (samples - 1) for rank in ranks)
    middle, reach = a * (1 - b) + b * (1 - a), 2 * np.sqrt(a * b * (1 - a) * (1 - b))
    angles = np.pi * (np.arange(256) + 0.5) / 256
    squares = middle + reach * np.cos(angles)
    weights = (reach * np.sin(angles)) ** 2 / (2 * a * squares * (1 - squares))
    forced = max(0, a + b - 1) / a  # subspaces that are this large must intersect
    return float(np.mean(np.sqrt(squares) * weights) + forced)


_principal_basis = jax.jit(principal_basis)


def _centred_pair(
    a: ArrayLike, b: ArrayLike, names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    first, second = map(centre, (a, b), names, strict=True)
    if len(first) != len(second):
        raise InputError(
            f"Each row must be the same sample in both matrices. {names[0]} has {len(first)} rows. "
            f"{names[1]} has {len(second)}."
        )
    for matrix in (first, second):
        matrix /= max(matrix.max(), -matrix.min())
    return first.astype("f4", copy=False), second.astype("f4", copy=False)


def _gram(x: Float[Array, "rows columns"]) -> Float[Array, "columns columns"]:
    return contract("ni,nj->ij", x, x)


@jax.jit
def _weighted(x: Centred, first: Basis, second: Basis) -> tuple[Array, Array]:
    """The correlations, and their weights in PWCCA (Morcos et al. 2018)."""
    left, correlations, _ = jnp.linalg.svd(contract("in,jn->ij", first, second), False)
    loadings = contract("ik,id->kd", left, contract("in,nd->id", first, x))
    return jnp.minimum(correlations, 1), jnp.abs(loadings).sum(1)


def _cka(a: Float[np.ndarray, "samples a"], b: Float[np.ndarray, "samples b"]) -> float:
    """In NumPy, which computes only half of a symmetric product."""
    if len(a) < max(a.shape[1], b.shape[1]):
        own = a @ a.T, b @ b.T
        shared = np.sum(own[0] * own[1], dtype="f8")
    else:
        own = a.T @ a, b.T @ b
        shared = np.sum((a.T @ b) ** 2, dtype="f8")
    first, second = (np.sum(x * x, dtype="f8") for x in own)
    return min(float(shared / np.sqrt(first * second)), 1.0)
