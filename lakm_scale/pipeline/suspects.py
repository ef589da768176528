"""`suspects`: rank the rows whose label is most likely wrong."""

import logging
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lakm_scale.algorithms.label_correction.passes import rank_suspects
from lakm_scale.algorithms.label_correction.suspects import SuspectCollector, SuspectLimit, SuspectScan, find_suspects
from lakm_scale.errors import InputError
from lakm_scale.pipeline.correction.job import (
    MIN_CLASSES,
    count_labeled_classes,
    estimate_correction_stages,
    prepare_corrector,
)
from lakm_scale.pipeline.correction.tables import (
    build_confusion_columns,
    check_table_replaceable,
    read_row_keys,
    resolve_outputs,
    write_arrow_table,
)
from lakm_scale.pipeline.fitting.fit_job import build_fit_request, open_fit
from lakm_scale.pipeline.fitting.problem_setup import ProblemSetup
from lakm_scale.pipeline.initial_centers import list_init_locations
from lakm_scale.pipeline.job_options import PathLike, pop_options
from lakm_scale.pipeline.parameters import KMeansParameters
from lakm_scale.pipeline.validation import check_count, make_rng

_logger = logging.getLogger("lakm_scale")

_PROBABILITY_METHOD = "probability"
_CENTER_METHOD = "det"  # under _PROBABILITY_METHOD, for the distance columns
_DEFAULT_SEED = 0  # so that a ranking can be reproduced while it is being reviewed
_UNSUPPORTED_PARAMETERS = {"n_clusters", "compute_labels"}


@dataclass(frozen=True)
class Suspects:
    """The result of `suspects`: two Arrow tables, whose `to_pandas()` returns a data frame.

    Attributes
    ----------
    table : pyarrow.Table
        `id` or `row`, `given`, `suggested`, `given_distance`, `suggested_distance`, `margin` and, under the default
        method, `error_probability`. The most suspicious row is first.
    summary : pyarrow.Table
        For each class: its rows, its suspects, and the three labels that are most often suggested for them.
    """

    table: pa.Table
    summary: pa.Table


def suspects(
    X: Any,
    y: Any = None,
    *,
    method: str = _PROBABILITY_METHOD,
    top: int = 1000,
    per_class: bool = False,
    out: PathLike | None = None,
    summary_out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Suspects:
    """Rank the rows whose features favor another class than their label.

    Parameters
    ----------
    X : numeric array-like of shape (n_samples, n_features), store or path
    y : array-like of shape (n_samples,) or path, optional
        The given labels; by default those of the store. A row without a label is never a suspect.
    method : str, default "probability"
        "probability" ranks by the `error_probability` of `correct_labels`. A method of `LearningAugmentedKMeans`, such
        as "det", lists the rows that are nearer to another class's center than to their own, and ranks by `margin`.
    top : int, default 1000
        The maximum number of rows to list.
    per_class : bool, default False
        Whether `top` applies to each given label instead of to all rows.
    out, summary_out : path ending in .parquet, .csv or .tsv, optional
        Also write `table` and `summary` to these files.
    overwrite : bool, default False
        Whether to replace existing files.
    **options
        Parameters of `LearningAugmentedKMeans`, and options for reading a file. Under "probability" the centers are
        those of "det", and affect only the distance columns.

    Returns
    -------
    Suspects
    """
    max_rows = check_count("top", top)
    if max_rows is None:
        raise InputError("top must be a positive integer, got None.")
    if unsupported := _UNSUPPORTED_PARAMETERS & options.keys():
        raise InputError(f"{min(unsupported)} does not apply to suspects, which fits one center for each class.")
    job, read_options = pop_options(options)
    ranks_by_probability = method == _PROBABILITY_METHOD
    parameters = KMeansParameters(
        **options, method=_CENTER_METHOD if ranks_by_probability else method, compute_labels=False
    )
    request = build_fit_request(parameters, X, y, None, job=job, read_options=read_options, label_consumer="suspects")
    limit = SuspectLimit(max_rows, bool(per_class))
    if ranks_by_probability:
        request = replace(
            request,
            estimate_later_stages=lambda fit: estimate_correction_stages(fit.context, fit.dataset, "auto", limit),
        )

    input_locations = [*request.inputs.locations, *list_init_locations(parameters.init)]
    outputs = resolve_outputs(out, summary_out, input_locations, read_options.storage_options)
    for location in outputs:
        check_table_replaceable(location, overwrite)

    with open_fit(request) as (setup, _):
        centers = setup.method.fit(setup.problem, None).centers
        if not ranks_by_probability:
            scan = find_suspects(setup.problem, centers, limit)
        elif count_labeled_classes(setup.problem.dataset) < MIN_CLASSES:
            scan = _list_no_suspects(setup, limit)
        else:
            seed = _DEFAULT_SEED if parameters.random_state is None else parameters.random_state
            scan = _rank_by_probability(setup, centers, limit, seed)
        result = Suspects(
            table=_build_row_table(setup, scan.suspects, ranks_by_probability),
            summary=_build_class_table(scan, setup.label_mapping.classes),
        )
    for output, table in zip(outputs, (result.table, result.summary), strict=True):
        write_arrow_table(output, table, overwrite)
    return result


def _list_no_suspects(setup: ProblemSetup, limit: SuspectLimit) -> SuspectScan:
    dataset = setup.problem.dataset
    scan = SuspectCollector(limit, dataset.n_groups).finish()
    scan.counts[0] = dataset.group_counts[:-1]
    return scan


def _rank_by_probability(setup: ProblemSetup, centers: np.ndarray, limit: SuspectLimit, seed: Any) -> SuspectScan:
    context = replace(setup.problem.context, journal=None)  # only the fit of the centers is resumable
    dataset = setup.problem.dataset
    classes = setup.label_mapping.classes
    _, corrector = prepare_corrector(context, setup.opened_input, dataset, classes, "auto", limit, make_rng(seed))
    if not corrector.is_informative:
        _logger.warning(
            "The features do not predict the labels significantly better than the class frequencies do, so this "
            "ranking says little."
        )
    return rank_suspects(context, dataset, corrector, centers, limit)


def _build_row_table(setup: ProblemSetup, suspect_rows: np.ndarray, ranks_by_probability: bool) -> pa.Table:
    class_labels = pa.array(setup.label_mapping.classes)
    columns = read_row_keys(setup.problem.context, setup.opened_input, suspect_rows["row"]) | {
        "given": class_labels.take(suspect_rows["given"]),
        "suggested": class_labels.take(suspect_rows["suggested"]),
        "given_distance": suspect_rows["to_given"],
        "suggested_distance": suspect_rows["to_suggested"],
        "margin": suspect_rows["to_given"] - suspect_rows["to_suggested"],
    }
    if ranks_by_probability:
        columns["error_probability"] = suspect_rows["score"].astype(np.float32)
    return pa.table(columns)


def _build_class_table(scan: SuspectScan, classes: np.ndarray) -> pa.Table:
    row_counts, suspect_counts = scan.counts
    columns = {
        "label": pa.array(classes),
        "rows": row_counts,
        "suspects": suspect_counts,
        "share": suspect_counts / np.maximum(row_counts, 1),
    }
    return pa.table(columns | build_confusion_columns(scan, classes))
