"""The reader of a `Table`."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.reader import ReadOptions, RowBatch, StreamReader, rebatch
from lakm_scale.formats.tabular.column_selection import match_column_roles, select_column_roles
from lakm_scale.formats.tabular.role_inference import ROLE_REMEDY
from lakm_scale.formats.tabular.sorted_classes import ClassRunDetector
from lakm_scale.formats.tabular.table import ColumnRoles, Table


class TableReader(StreamReader):
    """Reads the features, labels and ids of `table`. A later shard uses the same columns as `first_reader`."""

    def __init__(self, table: Table, options: ReadOptions, first_reader: TableReader | None = None) -> None:
        self.table = table
        self.roles: ColumnRoles
        if first_reader is None:
            self.roles = select_column_roles(table, options)
        else:
            self.roles = match_column_roles(table, first_reader.table, first_reader.roles)
        layout = table.get_feature_layout(self.roles, options)
        super().__init__(table.name, table.n_rows, layout.n_features, layout.dtype, options)
        self.has_labels = self.roles.label is not None
        self.has_ids = self.roles.id is not None
        self.has_default_labels = options.label_column is None

    def iter_blocks(self, threads: int) -> Generator[RowBatch]:
        return self.table.iter_blocks(self.roles, self.options, threads)

    def iter_batches(self, batch_rows: int, threads: int = 1) -> Iterator[RowBatch]:
        return self.iter_bounded_batches(batch_rows, None, threads)

    def iter_bounded_batches(self, batch_rows: int, max_text_bytes: int | None, threads: int) -> Iterator[RowBatch]:
        detectors = {index: ClassRunDetector(first_value) for index, first_value in self.roles.class_candidates}
        with closing(self.iter_blocks(threads)) as blocks:
            for batch in rebatch(self._cast_blocks(blocks), batch_rows, max_text_bytes):
                for feature_index, detector in detectors.items():
                    detector.update(batch.points[:, feature_index])
                self._check_class_runs(detectors, is_complete=False)
                yield batch._replace(ids=self.table.convert_ids(batch.ids)) if self.has_ids else batch
                del batch  # free it before the next one is read
        self._check_class_runs(detectors, is_complete=True)

    def _check_class_runs(self, detectors: dict[int, ClassRunDetector], is_complete: bool) -> None:
        for feature_index, detector in detectors.items():
            if detector.is_class_column(is_complete):
                values = format_name_list([f"{value:.0f}" for value in detector.run_values])
                raise InputError(
                    f"{self.name}: {self.table.format_column(self.roles.features[feature_index])} looks like a class "
                    f"by which the rows are sorted: it holds one run of each of {values}. {ROLE_REMEDY}"
                )

    def describe_feature(self, index: int) -> str:
        features = self.roles.features
        if len(features) == self.n_features:
            return self.table.format_column(features[index])
        return f"{self.table.format_column(features[0])}, element {index}" if len(features) == 1 else f"feature {index}"

    def get_table_metadata(self) -> dict[str, Any]:
        names = self.table.column_names
        roles = self.roles
        used_columns = {*roles.features, roles.label, roles.id}
        return {
            "header": self.table.has_header,
            "feature_columns": [names[column] for column in roles.features],
            "label_column": None if roles.label is None else names[roles.label],
            "id_column": None if roles.id is None else names[roles.id],
            "dropped_columns": [name for column, name in enumerate(names) if column not in used_columns],
            **self.table.get_format_metadata(),
        }
