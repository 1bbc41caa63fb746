"""SVCCA in float64 by the textbook's route: project, whiten the covariances, and decompose."""

import numpy as np


def reduced(x, variance=0.99):
    x = np.asarray(x, np.float64)
    x = x - x.mean(0)
    _, values, right = np.linalg.svd(x, full_matrices=False)
    rank = 1 + np.searchsorted(np.cumsum(values**2) / np.sum(values**2), variance)
    return x @ right[:rank].T


def exact_correlations(a, b, variance=0.99):
    x, y = reduced(a, variance), reduced(b, variance)
    left, right = (np.linalg.inv(np.linalg.cholesky(z.T @ z)) for z in (x, y))
    return np.linalg.svd(left @ x.T @ y @ right.T, compute_uv=False), (x.shape[1], y.shape[1])
