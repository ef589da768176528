"""The tag under which each result type of a pass is stored in checkpoints.

Tags are stored data: keep them when a class moves or is renamed. Fields are stored by position. A pass whose result
contains an unlisted class is not checkpointed, so a resumed fit repeats it.
"""

from lakm_scale.algorithms.common import assignment, top_cost_rows
from lakm_scale.algorithms.label_correction import suspects
from lakm_scale.algorithms.outliers import labeling, trimming
from lakm_scale.algorithms.refinement import ring_coreset
from lakm_scale.dataset import partitions, quantiles, row_cost_table
from lakm_scale.dataset.columnar import tiles
from lakm_scale.dataset.input import row_metadata
from lakm_scale.io.memory_map import FileArray
from lakm_scale.kernels.accumulators.sums import ClusterSums
from lakm_scale.kernels.accumulators.weiszfeld import WeiszfeldSums
from lakm_scale.store.labels import LabelSlice

RESULT_TYPES: dict[str, type] = {
    "assignment_result": assignment.AssignmentResult,
    "cluster_sums": ClusterSums,
    "column_tile_file": tiles.ColumnTile,
    "cost_scan": trimming.CostScan,
    "file_array": FileArray,
    "label_codes": partitions.PartitionLabels,
    "label_counts": row_metadata.LabelCounts,
    "label_slice": LabelSlice,
    "ring_coreset": ring_coreset.RingCoreset,
    "ring_sample": ring_coreset.RingSample,
    "row_block": partitions.Block,
    "row_cost_page": row_cost_table.RowCostEntry,
    "selection_result": quantiles.GroupThresholds,
    "selection_scan": quantiles.ThresholdScan,
    "selection_search": quantiles.ThresholdSearch,
    "suspect_rows": suspects.SuspectScan,
    "top_cost_rows": top_cost_rows.TopCostRows,
    "weiszfeld_sums": WeiszfeldSums,
    "written_labels": labeling.WrittenLabels,
}
