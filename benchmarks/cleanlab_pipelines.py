"""cleanlab's pipelines: out-of-sample class probabilities, then `find_label_issues`, then the most probable class."""

from typing import NamedTuple

import numpy as np

NEIGHBOR_COUNT = 10
FOLD_COUNT = 5
MAX_LOGISTIC_FEATURES = 384  # wider rows are reduced to LOGISTIC_COMPONENTS principal components
LOGISTIC_COMPONENTS = 128
HNSW_DEGREE = 16


class Relabeling(NamedTuple):
    labels: np.ndarray
    error_scores: np.ndarray  # (n_rows,) in [0, 1]; higher where the given label is more likely wrong


def find_exact_neighbors(points: np.ndarray, query_count: int | None = None) -> np.ndarray:
    """Return the NEIGHBOR_COUNT nearest other rows of the first `query_count` rows, from faiss."""
    import faiss

    points = np.ascontiguousarray(points, np.float32)
    return _drop_self_matches(faiss.knn(points[:query_count], points, NEIGHBOR_COUNT + 1)[1])


def find_hnsw_neighbors(points: np.ndarray) -> np.ndarray:
    """Like `find_exact_neighbors`, from a graph that is half as dense as faiss's usual one, and so faster."""
    import faiss

    points = np.ascontiguousarray(points, np.float32)
    index = faiss.IndexHNSWFlat(points.shape[1], HNSW_DEGREE)
    index.add(points)
    return _drop_self_matches(index.search(points, NEIGHBOR_COUNT + 1)[1])


def _drop_self_matches(neighbors: np.ndarray) -> np.ndarray:
    is_self = neighbors == np.arange(len(neighbors))[:, None]
    return np.take_along_axis(neighbors, is_self.argsort(axis=1, kind="stable")[:, :NEIGHBOR_COUNT], axis=1)


def predict_from_neighbors(neighbors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return leave-one-out class frequencies, which use more rows than five-fold ones would."""
    counts = np.zeros((len(labels), labels.max() + 1))
    for column in neighbors.T:
        counts[np.arange(len(labels)), labels[column]] += 1
    return counts / neighbors.shape[1]


def prepare_logistic_features(points: np.ndarray, metric: str, reduce: bool = True) -> np.ndarray:
    """Standardize the features, or their leading principal components. Embeddings are scaled as a whole."""
    from sklearn.decomposition import PCA

    features = points.astype(np.float32)
    if reduce and features.shape[1] > MAX_LOGISTIC_FEATURES:
        features = PCA(LOGISTIC_COMPONENTS, svd_solver="covariance_eigh").fit_transform(features)
    features = features - features.mean(axis=0)
    return features / np.maximum(features.std(axis=None if metric == "cosine" else 0), 1e-6)


def predict_with_logistic_regression(features: np.ndarray, labels: np.ndarray, alpha: float) -> np.ndarray:
    """Return five-fold class probabilities under the L2 penalty `alpha`."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import KFold, cross_val_predict

    folds = KFold(FOLD_COUNT, shuffle=True, random_state=0)
    return cross_val_predict(LogisticRegression(alpha=alpha), features, labels, cv=folds, method="predict_proba")


def relabel_with_cleanlab(labels: np.ndarray, probabilities: np.ndarray) -> Relabeling:
    """Give each row that cleanlab flags its most probable class. The score is one minus its self-confidence."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    is_flagged = find_label_issues(labels, probabilities, n_jobs=1)
    corrected = np.where(is_flagged, probabilities.argmax(axis=1), labels)
    return Relabeling(corrected, 1 - get_label_quality_scores(labels, probabilities))
