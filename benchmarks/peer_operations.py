"""The peers of each operation in `matrix.py` and `predict.py`. Their times exclude start-up and loading the rows."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from file_io import copy_and_sync, sync_file
from peer_assignment import Assigner, make_assigner, run_in_threads, select_fastest_settings
from peer_fit import Trainer, train_centers
from shapes import Shape, ShapeFiles
from timing import measure_min_seconds

READ_BLOCK_WORDS = 2**20

type Candidates = dict[str, Callable[[], object]]


class PeerTime(NamedTuple):
    seconds: float
    name: str


class PeerResults(NamedTuple):
    times: dict[str, PeerTime]  # by operation
    fitted_centers: np.ndarray | None


class PeerOperations:
    """Each `make_*_candidates` method returns the implementations of one operation, by name."""

    def __init__(self, shape: Shape, files: ShapeFiles, libraries: list[str], output_directory: Path) -> None:
        self.shape = shape
        self.files = files
        self.libraries = libraries
        self.output_directory = output_directory
        self.points = np.load(files.points)
        self.labels = np.load(files.labels)
        self.fitted_centers = None

    @cached_property
    def assigners(self) -> list[Assigner]:
        centers = self.shape.generate_centers()
        fastest_settings = select_fastest_settings(self.libraries, self.points, centers)
        return [make_assigner(settings, centers) for settings in fastest_settings]

    def make_read_candidates(self) -> Candidates:
        content = self.points.reshape(-1).view(np.uint8)
        words = content[: len(content) // 8 * 8].view(np.uint64)

        def read_blocks(starts):
            for start in starts:
                np.bitwise_or.reduce(words[start : start + READ_BLOCK_WORDS])

        return {"read": partial(run_in_threads, read_blocks, range(0, len(words), READ_BLOCK_WORDS))}

    def make_convert_candidates(self) -> Candidates:
        def copy_files():
            for path in (self.files.points, self.files.labels):
                copy_and_sync(path, self.output_directory / path.name)

        return {"synced copy": copy_files}

    def make_predict_candidates(self) -> Candidates:
        """These serve the cosine metric too: among centers of equal norm, both metrics select the same one."""
        return {assigner.settings.library: partial(assigner.assign_rows, self.points) for assigner in self.assigners}

    def make_fit_candidates(self) -> Candidates:
        """faiss on 256 rows per center from the label means, then the fastest assignment."""
        assigner = self.assigners[0]
        spherical = self.shape.metric == "cosine"

        def fit_rows():
            trainer = Trainer("faiss", 256)
            self.fitted_centers = train_centers(trainer, self.points, self.labels, self.shape.cluster_count, spherical)
            # The assigner was built, untimed, for other centers. Its time does not depend on their values.
            return assigner.assign_rows(self.points)

        return {f"faiss and {assigner.settings.library}": fit_rows}

    def make_transform_candidates(self) -> Candidates:
        """Both return float64, as lakm_scale does."""
        from sklearn.metrics.pairwise import cosine_distances, euclidean_distances

        rows = self.points[: self.shape.transform_row_count]
        centers = self.shape.generate_centers()
        compute_distances = cosine_distances if self.shape.metric == "cosine" else euclidean_distances
        scaled_centers = np.ascontiguousarray(-2 * centers.T)
        center_norms = (centers**2).sum(axis=1)
        block_rows = max(64, 2**16 // max(centers.shape))

        def transform_in_blocks():
            distances = np.empty((len(rows), len(centers)))

            def transform_blocks(starts):
                for start in starts:
                    block = rows[start : start + block_rows].astype(np.float64, copy=False)
                    out = np.matmul(block, scaled_centers, out=distances[start : start + block_rows])
                    out += center_norms
                    out += np.einsum("ij,ij->i", block, block)[:, None]
                    np.sqrt(out, out=out)

            run_in_threads(transform_blocks, range(0, len(rows), block_rows))

        return {
            "sklearn": lambda: compute_distances(rows.astype(np.float64, copy=False), centers),
            "numpy": transform_in_blocks,
        }

    def make_evaluate_candidates(self) -> Candidates:
        from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

        true_labels = self.shape.generate_true_labels()

        def compute_scores():
            return adjusted_rand_score(true_labels, self.labels), normalized_mutual_info_score(true_labels, self.labels)

        return {"sklearn": compute_scores}

    def make_export_candidates(self) -> Candidates:
        import pyarrow
        import pyarrow.parquet

        path = self.output_directory / "peer.parquet"

        def write_labels():
            table = pyarrow.table({"row": np.arange(len(self.labels)), "label": self.labels})
            encodings = {"row": "DELTA_BINARY_PACKED"}
            pyarrow.parquet.write_table(table, path, use_dictionary=["label"], column_encoding=encodings)
            sync_file(path)

        return {"pyarrow": write_labels}


CANDIDATE_FACTORIES = {
    "convert": PeerOperations.make_convert_candidates,
    "fit": PeerOperations.make_fit_candidates,
    "predict": PeerOperations.make_predict_candidates,
    "score": PeerOperations.make_predict_candidates,  # only the labels, which is less work than a score
    "transform": PeerOperations.make_transform_candidates,
    "evaluate": PeerOperations.make_evaluate_candidates,
    "export": PeerOperations.make_export_candidates,
}


def time_fastest(candidates: Candidates) -> PeerTime:
    return min(PeerTime(measure_min_seconds(function), name) for name, function in candidates.items())


def time_peer_operations(
    shape: Shape, files: ShapeFiles, operations: list[str], libraries: list[str], output_directory: Path
) -> PeerResults:
    """Time the fastest peer of each operation. An operation without a peer gets the time to read the rows."""
    peers = PeerOperations(shape, files, libraries, output_directory)
    times = {
        operation: time_fastest(CANDIDATE_FACTORIES[operation](peers))
        for operation in operations
        if operation in CANDIDATE_FACTORIES
    }
    if operations_without_peer := set(operations) - set(times):
        times |= dict.fromkeys(operations_without_peer, time_fastest(peers.make_read_candidates()))
    return PeerResults(times, peers.fitted_centers)


def time_peer_predict(shapes: list[Shape], libraries: list[str]) -> dict[Shape, PeerTime]:
    """Time the fastest assignment of each shape. The peers compute in float32, so all dtypes share one tuning."""
    times = {}
    fastest_settings = {}
    for shape in shapes:
        rows = shape.generate_tiled_rows()
        centers = shape.generate_centers()
        if centers.shape not in fastest_settings:
            fastest_settings[centers.shape] = select_fastest_settings(libraries, rows.astype(np.float32), centers)
        times[shape] = min(
            PeerTime(measure_min_seconds(make_assigner(settings, centers).assign_rows, rows), settings.library)
            for settings in fastest_settings[centers.shape]
        )
    return times
