"""The interface of the per-cluster statistics that a pass gathers."""

from abc import ABC, abstractmethod

import numpy as np


class Accumulator[Result](ABC):
    """Running statistics of the rows of one partition against fixed centers. Used by one thread."""

    @abstractmethod
    def add(self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        """Add each row to the cluster of its label.

        Parameters
        ----------
        points : (n_samples, n_features) array
            C-contiguous and finite.
        labels : (n_samples,) int32 array
        weights : (n_samples,) float64 array, or None if every weight is 1

        Returns
        -------
        The (n_samples,) float64 unweighted cost of each row, or None if the statistics did not require them.
        """

    def add_scaled(
        self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, scales: np.ndarray
    ) -> np.ndarray | None:
        """`add` each row multiplied by its value in the (n_samples,) float64 `scales`."""
        return self.add(points * scales[:, None], labels, weights)

    @abstractmethod
    def get_totals(self) -> Result:
        """Return the statistics so far. They have `total_weights` and `cost`, and `merge` combines two of them."""
