"""Correlated noise with whole matrices and brute force, as an oracle."""

import itertools

import numpy as np
from scipy import optimize, stats


def blt_matrix(decays, scales, rounds):
    matrix = np.eye(rounds)
    for row, column in zip(*np.tril_indices(rounds, -1), strict=True):
        matrix[row, column] = np.dot(scales, np.power(decays, row - column - 1))
    return matrix


def banded_matrix(coefficients, rounds):
    matrix = sum(c * np.eye(rounds, k=-band) for band, c in enumerate(coefficients))
    return matrix / np.linalg.norm(coefficients)


def worst_case(gram, times, separation):
    """The greatest ‖Mx‖² over all that a client can send, at any times far enough apart."""
    best = 0.0
    for size in range(1, len(times) + 1):
        for turns in itertools.combinations(range(len(times)), size):
            if (np.diff(turns) >= separation).all():
                best = max(best, np.abs(gram[np.ix_(turns, turns)]).sum())
    return best


def gram_with_kills(matrix, rounds, kills):
    """Of every sum that was seen, with each one's round. A kill is (checkpoint, rounds lost)."""
    paths = [list(range(t + 1)) for t in range(rounds)]
    for checkpoint, lost in kills:
        first = len(paths)
        paths += [[*range(checkpoint), *range(first, first + t + 1)] for t in range(lost)]
    mixing, inverse = np.zeros((len(paths), len(paths))), np.linalg.inv(matrix)
    for row, path in zip(mixing, paths, strict=True):
        row[path] = inverse[len(path) - 1, : len(path)]
    return np.linalg.inv(mixing @ mixing.T), np.array([len(path) - 1 for path in paths])


def gaussian_epsilon(mu, delta):
    """Balle and Wang, arXiv:1805.06530, theorem 8."""

    def excess(epsilon):
        tail = np.exp(epsilon + stats.norm.logcdf(-mu / 2 - epsilon / mu))
        return stats.norm.cdf(mu / 2 - epsilon / mu) - tail - delta

    return optimize.brentq(excess, 0, 1e4, xtol=1e-10)
