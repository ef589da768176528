"""`OpenedInput`: partitions whose label codes have yet to be mapped to groups."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.group_counts import ensure_group_counts
from lakm_scale.dataset.partitions import Partition, ScanOptions, SegmentPartition
from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.dataset.read_memory import estimate_read_bytes
from lakm_scale.execution.context import JobContext
from lakm_scale.store.reader import Store

WEIGHT_BYTES = 8  # weights are kept as float64


@dataclass(frozen=True)
class OpenedInput:
    """The rows of an input, divided into partitions.

    Attributes
    ----------
    name : str
        For messages.
    partitions : sequence of Partition
    n_features : int
    dtype : numpy.dtype
    labels : ndarray of shape (n_codes,)
        The label value of each code.
    label_counts : int64 ndarray of shape (n_codes,)
        The row count of each code.
    store : Store or None
        The user's store, or the one in scratch space to which a stream was converted.
    in_memory : bool
        Whether the points are an array in this process, so that results are returned as NumPy arrays.
    skip_nonfinite : bool
        Whether passes leave out invalid rows instead of raising an error.
    storage_options : dict or None
    unmatched_count : int
        The rows for which a join by id found no label.
    has_unknown_labels : bool
        In a preview, whether there are labels that will only be read together with the points.
    load_probabilities : callable or None
        If the labels are class probabilities, copies them to scratch space and returns their `ProbabilityMatrix`.
    preprocessing : Preprocessing or None
        What every dataset of this input applies to its rows.
    imputes : bool
        Whether `preprocessing` replaces NaN and infinity. Otherwise a row that contains them is invalid.
    """

    name: str
    partitions: Sequence[Partition]
    n_features: int
    dtype: np.dtype
    labels: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    label_counts: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    store: Store | None = None
    in_memory: bool = False
    skip_nonfinite: bool = False
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    unmatched_count: int = 0
    has_unknown_labels: bool = False
    load_probabilities: Callable[[], Any] | None = field(default=None, repr=False)
    preprocessing: Preprocessing | None = None
    imputes: bool = False

    @property
    def feature_names(self) -> list[str] | None:
        """The name of each feature, if a header gave them."""
        table_metadata = {} if self.store is None else self.store.manifest.table_metadata
        names = table_metadata["feature_columns"] if table_metadata.get("header") else []
        return names if len(names) == self.n_features else None

    @property
    def n_rows(self) -> int:
        return self.partitions[-1].first_row + self.partitions[-1].n_rows

    @property
    def row_bytes(self) -> int:
        return self.n_features * self.dtype.itemsize

    def to_dataset(
        self,
        context: JobContext,
        group_of_code: np.ndarray,
        n_groups: int,
        normalize: bool = False,
        count_groups: bool = True,
    ) -> Dataset:
        """Return the `Dataset` that passes run on.

        Parameters
        ----------
        context : JobContext
        group_of_code : integer ndarray of shape (n_codes,)
            The group of each label code, or `n_groups` for no prediction.
        n_groups : int
        normalize : bool
            Scale each row to unit length when it is read.
        count_groups : bool
            Spend a pass, if weights or skipped rows require one, to count the groups. Otherwise the counts ignore both.
        """
        check_finite = self._may_be_nonfinite() and not self.imputes
        skip_invalid = self.skip_nonfinite or (self.store is not None and check_finite)
        group_table = np.concatenate(([n_groups], group_of_code)).astype(np.int32)
        first = self.partitions[0]
        scan_options = ScanOptions(
            group_table,
            check_finite,
            skip_invalid,
            normalize,
            verify_checksums=isinstance(first, SegmentPartition),
            preprocessing=self._get_required_preprocessing(),
        )
        if first.label_codes is not None:
            scan_options = copy.replace(scan_options, labels=self.labels)
        unlabeled_count = self.n_rows - self.label_counts.sum()
        group_counts = np.bincount(group_table, np.concatenate(([unlabeled_count], self.label_counts)), n_groups + 1)
        dtype = scan_options.get_block_dtype(self.dtype)
        partition_rows = max(partition.n_rows for partition in self.partitions)
        dataset = Dataset(
            self.name,
            self.partitions,
            scan_options,
            self.n_rows,
            self.n_features,
            dtype,
            group_counts,
            group_counts,
            first.weights is not None,
            estimate_read_bytes(partition_rows, self.n_features * dtype.itemsize, first.weights is not None),
            self.n_rows * self.row_bytes,
        )
        return ensure_group_counts(context, dataset) if count_groups else dataset

    def _may_be_nonfinite(self) -> bool:
        """Conversion has checked a store, which holds non-finite rows only if on_nonfinite was "skip" then."""
        return self.dtype.kind == "f" if self.store is None else self.store.manifest.nonfinite_count > 0

    def _get_required_preprocessing(self) -> Preprocessing | None:
        """Return `preprocessing` unless it would change no row, so that such rows keep their dtype and their speed."""
        if self.preprocessing is None:
            return None
        changes_rows = self.preprocessing.changes_finite_rows or (self.imputes and self._may_be_nonfinite())
        return self.preprocessing if changes_rows else None
