"""Two-dimensional maps of a feature's mean vectors, and a tree of the languages."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from sklearn.manifold import TSNE

from langdims_jax.typology.design import Group

_POINTS = 480


def tsne_by_value(
    vectors: Sequence[Float[np.ndarray, "layers+1 sentences width"]],
    groups: Sequence[Group],
    layer: int,
    seed: int,
) -> Float[np.ndarray, "values sample 2"]:
    """A point for each value and sampled sentence. Unlike in SVCCA, the means are not centred."""
    order = np.random.default_rng(seed).permutation(vectors[0].shape[1])
    rows = np.sort(order[: _POINTS // len(groups)])
    means = np.concatenate([np.mean([vectors[n][layer, rows] for n in x], 0) for x in groups])
    tsne = TSNE(perplexity=min(30, (len(means) - 1) / 3), max_iter=500, random_state=seed)
    return tsne.fit_transform(means).reshape(len(groups), -1, 2)


def language_tree(similarity: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n-1 4"]:
    """Average linkage on one minus the score, in SciPy's form."""
    distances = squareform(np.maximum(1 - similarity, 0), checks=False)
    return hierarchy.linkage(distances, "average", optimal_ordering=True)
