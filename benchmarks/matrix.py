"""Every operation through every interface, compared with its fastest peer, on shapes that were not used for tuning.

An operation that no other library offers is compared with the time to read the data.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import data
import numpy as np
from file_io import fill_page_cache, remove_path
from harness import compute_cost, print_table, start_local_cluster
from peer_environment import install_peers, measure_peer
from peer_operations import PeerTime, time_peer_operations
from shapes import Shape
from timing import measure_in_subprocess, measure_min_seconds

import lakm_scale

INTERFACES = ["array", "store", "CLI", "cluster"]
CORE_OPERATIONS = ["fit", "predict", "transform", "score"]
COMMON_OPERATIONS = ["convert", *CORE_OPERATIONS, "suspects", "evaluate", "export"]
NAMED_METHODS = [
    "fast-filtering",
    "fast-filtering-guaranteed",
    "fast-sampling",
    "fast-estimation",
    "det",
    "ergun",
    "mean",
]
ROBUST_FITS = ["kmedian", "kmedian fast-sampling", "kmedian nguyen", "kmedian ergun", "thresholded-kmeans", "kcenter"]
ALL_OPERATIONS = COMMON_OPERATIONS + NAMED_METHODS + ROBUST_FITS
ESTIMATOR_CLASS_NAMES = {  # by the value of `lakm fit --estimator`
    "kmeans": "LearningAugmentedKMeans",
    "kmedian": "LearningAugmentedKMedian",
    "thresholded-kmeans": "ThresholdedKMeans",
    "kcenter": "KCenter",
}
OUTPUT_DIRECTORY = data.DATA_DIRECTORY / "matrix-out"
MODEL_DIRECTORY = OUTPUT_DIRECTORY / "model"


class Case(NamedTuple):
    shape: Shape
    operations: list[str]
    multiprocess_operations: list[str]  # those that also run from the command line and on a cluster


CASES = [
    Case(Shape(2000, 18, "float64", 20), COMMON_OPERATIONS, ["fit"]),
    Case(
        Shape(10**8, 3, "int8", 20, uneven=True), ["convert", *CORE_OPERATIONS, "export"], ["convert", "fit", "predict"]
    ),
    Case(
        Shape(3 * 10**6, 18, "float32", 300, uneven=True),
        [*CORE_OPERATIONS, "suspects", *NAMED_METHODS],
        ["fit", "det"],
    ),
    Case(
        Shape(5 * 10**6, 100, "uint8", 20), ALL_OPERATIONS, [*COMMON_OPERATIONS, "fast-filtering", "kmedian", "kcenter"]
    ),
    Case(Shape(10**6, 100, "float64", 2), ["convert", *CORE_OPERATIONS, "fast-filtering", *ROBUST_FITS], ["predict"]),
    Case(Shape(2 * 10**5, 100, "float32", 4096), CORE_OPERATIONS, ["predict"]),
    Case(
        Shape(3 * 10**5, 768, "float16", 300, metric="cosine"),
        ["convert", *CORE_OPERATIONS, "suspects"],
        ["fit", "predict"],
    ),
    Case(
        Shape(10**5, 3072, "float32", 20, uneven=True), ["convert", *CORE_OPERATIONS, "fast-filtering", "det"], ["fit"]
    ),
]


class LakmResults(NamedTuple):
    seconds: dict[tuple[str, str], float]  # by operation and interface
    default_fit_cost: float


def reset_output_directory() -> None:
    remove_path(OUTPUT_DIRECTORY)
    OUTPUT_DIRECTORY.mkdir()


def get_estimator_name(operation: str) -> str:
    return operation.split()[0] if operation in ROBUST_FITS else "kmeans"


def get_estimator_parameters(operation: str, shape: Shape) -> dict:
    if operation in ("thresholded-kmeans", "kcenter"):
        return {"n_clusters": shape.cluster_count}
    method = operation.split()[-1] if operation in NAMED_METHODS or " " in operation else "auto"
    return {"method": method, "metric": shape.metric}


def make_estimator(operation: str, shape: Shape, **options):
    estimator_class = getattr(lakm_scale, ESTIMATOR_CLASS_NAMES[get_estimator_name(operation)])
    return estimator_class(random_state=0, **get_estimator_parameters(operation, shape), **options)


def make_transform_call(shape: Shape, model, X, client) -> Callable:
    row_count = shape.transform_row_count
    if isinstance(X, np.ndarray):
        return lambda: model.transform(X[:row_count])
    if row_count == shape.row_count:
        return lambda: np.asarray(model.transform(X))
    points_path = data.build_shape_files(shape).points
    truncated_store = data.build_once(
        f"{shape.file_stem}-head.zarr", lambda path: lakm_scale.convert(points_path, path, max_rows=row_count)
    )
    return lambda: model.transform(truncated_store).compute(scheduler=client or "threads")


def make_python_call(operation: str, shape: Shape, model, X, y, client) -> Callable | None:
    """Return the call to time, or None if the interface lacks `operation`. `y` is None when `X` is a store."""
    files = data.build_shape_files(shape)
    options = {"progress": False, "client": client}
    model.set_params(**options)
    is_array = y is not None
    match operation:
        case "convert" | "export" if is_array:
            return None
        case "evaluate" | "export" if client is not None:
            return None
        case "convert":
            target = OUTPUT_DIRECTORY / "store"
            return partial(lakm_scale.convert, files.points, target, labels=files.labels, overwrite=True, **options)
        case "predict":
            return partial(model.predict, X)
        case "transform":
            return make_transform_call(shape, model, X, client)
        case "score":
            return partial(model.score, X)
        case "suspects":
            return partial(lakm_scale.suspects, X, y, metric=shape.metric, random_state=0, **options)
        case "evaluate" if is_array:
            return partial(lakm_scale.evaluate, np.asarray(model.labels_), y)
        case "evaluate":
            return partial(lakm_scale.evaluate, model, files.labels)
        case "export":
            return partial(lakm_scale.export, model, labels=OUTPUT_DIRECTORY / "labels.parquet", overwrite=True)
        case _:
            return partial(make_estimator(operation, shape, **options).fit, X, y)


def make_command_call(operation: str, shape: Shape) -> Callable | None:
    """Return a call that runs the `lakm` command of `operation`, or None if there is no such command."""
    files = data.build_shape_files(shape)
    match operation:
        case "transform" | "score":
            return None
        case "convert":
            arguments = ["convert", files.points, OUTPUT_DIRECTORY / "store", "--labels", files.labels, "--overwrite"]
        case "predict":
            output_path = OUTPUT_DIRECTORY / "labels.zarr"
            arguments = ["predict", MODEL_DIRECTORY, files.store, "--out", output_path, "--overwrite"]
        case "suspects":
            output_path = OUTPUT_DIRECTORY / "suspects.parquet"
            arguments = ["suspects", files.store, f"--metric={shape.metric}", "--out", output_path, "--overwrite"]
        case "evaluate":
            arguments = ["evaluate", MODEL_DIRECTORY, "--reference", files.labels]
        case "export":
            arguments = ["export", MODEL_DIRECTORY, "--labels", OUTPUT_DIRECTORY / "labels.parquet", "--overwrite"]
        case _:
            arguments = ["fit", files.store, "--out", OUTPUT_DIRECTORY / "fitted", "--overwrite", "--seed=0"]
            arguments.append(f"--estimator={get_estimator_name(operation)}")
            for name, value in get_estimator_parameters(operation, shape).items():
                arguments.append(f"--{name.replace('_', '-')}={value}")
    command = [sys.executable, "-m", "lakm_scale", *arguments]
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


def time_lakm_operations(case: Case, interfaces: list[str]) -> LakmResults:
    files = data.build_shape_files(case.shape)
    model = make_estimator("fit", case.shape, progress=False).fit(files.store)
    model.save(MODEL_DIRECTORY)
    seconds = {}
    for interface in interfaces:
        operations = case.operations
        if interface in ("CLI", "cluster"):
            operations = [operation for operation in operations if operation in case.multiprocess_operations]
        with start_local_cluster() if interface == "cluster" and operations else nullcontext() as client:
            X = np.load(files.points) if interface == "array" else files.store
            y = np.load(files.labels) if interface == "array" else None
            for operation in operations:
                if interface == "CLI":
                    call = make_command_call(operation, case.shape)
                else:
                    call = make_python_call(operation, case.shape, model, X, y, client)
                if call is not None:
                    seconds[operation, interface] = measure_min_seconds(call)
    return LakmResults(seconds, model.inertia_)


def format_cell(seconds: float | None, peer: PeerTime) -> str:
    if seconds is None:
        return ""
    ratio = f"{seconds / peer.seconds:.0f} reads" if peer.name == "read" else f"{peer.seconds / seconds:.2f}x"
    return f"{seconds:.3g} ({ratio})"


def run_case(case: Case, interfaces: list[str], libraries: list[str]) -> list[list[str]]:
    """Return one table row for each operation."""
    files = data.build_shape_files(case.shape)
    fill_page_cache(*files)
    reset_output_directory()
    lakm = measure_in_subprocess(time_lakm_operations, case, interfaces).value
    reset_output_directory()
    peers = measure_peer(time_peer_operations, case.shape, files, case.operations, libraries, OUTPUT_DIRECTORY).value
    rows = []
    for operation in case.operations:
        peer = peers.times[operation]
        description = peer.name
        if operation == "fit":
            peer_cost = compute_cost(peers.fitted_centers, files.store, case.shape.metric)
            description += f", cost {peer_cost / lakm.default_fit_cost:.3f}"
        cells = [format_cell(lakm.seconds.get((operation, interface)), peer) for interface in interfaces]
        rows.append(["" if rows else str(case.shape), operation, f"{peer.seconds:.3g} ({description})", *cells])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="indices into CASES")
    parser.add_argument("--operations", nargs="+", choices=ALL_OPERATIONS, default=ALL_OPERATIONS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--keep", action="store_true", help="keep the generated data for another run")
    arguments = parser.parse_args()
    libraries = install_peers()
    os.environ["PYTHONWARNINGS"] = "ignore"
    rows = []
    for index in arguments.cases:
        case = CASES[index]
        if operations := [operation for operation in case.operations if operation in arguments.operations]:
            rows += run_case(case._replace(operations=operations), arguments.interfaces, libraries)
        if not arguments.keep:
            for path in data.DATA_DIRECTORY.glob(f"{case.shape.file_stem}*"):
                remove_path(path)
    remove_path(OUTPUT_DIRECTORY)
    print_table(["Shape", "Operation", "Peer, s", *arguments.interfaces], rows)


if __name__ == "__main__":
    main()
