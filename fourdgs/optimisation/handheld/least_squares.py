"""Gauss-Newton steps for sparse residuals whose normal equations are banded."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

DIFFERENCE = np.array([[1], [-1]])  # the derivatives of one variable minus another
DAMPING = 0.01  # the inverse variance of a step


class Term(NamedTuple):
    """M residuals, each a function of K variables."""

    residuals: np.ndarray  # [M]
    variables: np.ndarray  # [K, M]
    derivatives: np.ndarray  # broadcasts to [K, M]
    weights: np.ndarray  # [M]

    def apply_loss(self, deviation: np.ndarray | float, exponent: np.ndarray | float) -> "Term":
        """Reweight for a loss of scale `deviation`: `exponent` 0 is squared, 0.5 Huber, 1 Cauchy, 2 Geman-McClure."""
        return self._replace(weights=self.weights / deviation**2 / (1 + (self.residuals / deviation) ** 2) ** exponent)


def compute_step(terms: Iterable[Term], variable_count: int) -> np.ndarray:
    from scipy import sparse
    from scipy.linalg import solveh_banded

    jacobians, residuals = [], []
    for term in terms:
        root = np.sqrt(term.weights)
        entries, rows = (
            np.broadcast_to(values, term.variables.shape).ravel()
            for values in (term.derivatives * root, np.arange(len(root)))
        )
        jacobians.append(sparse.csr_array((entries, (rows, term.variables.ravel())), (len(root), variable_count)))
        residuals.append(root * term.residuals)
    jacobian = sparse.vstack(jacobians, "csr")
    normal = sparse.tril(jacobian.T @ jacobian + DAMPING * sparse.eye_array(variable_count), format="coo")
    bands = np.zeros(((normal.row - normal.col).max() + 1, variable_count), order="F")
    bands[normal.row - normal.col, normal.col] = normal.data
    return -solveh_banded(
        bands, jacobian.T @ np.concatenate(residuals), overwrite_ab=True, lower=True, check_finite=False
    )
