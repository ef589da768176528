"""Out-of-core learning-augmented clustering."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Names are imported on first use: scikit-learn and numba take seconds to import, and `lakm --help` needs neither.
_MODULE_OF_NAME = {
    "InputError": "errors",
    "KCenter": "estimators.kcenter",
    "LabelCorrection": "pipeline.correction.result",
    "LakmError": "errors",
    "LearningAugmentedKMeans": "estimators.kmeans",
    "LearningAugmentedKMedian": "estimators.kmedian",
    "Plots": "plotting.plots",
    "Progress": "display.meter",
    "Store": "store.reader",
    "StoreError": "errors",
    "ThresholdedKMeans": "estimators.thresholded_kmeans",
    "append": "conversion.api",
    "convert": "conversion.api",
    "correct_labels": "pipeline.correction.api",
    "corrupt": "experiments.corruption",
    "discard": "conversion.api",
    "evaluate": "experiments.evaluation",
    "export": "pipeline.export",
    "find_representatives": "pipeline.outputs.selection",
    "load_model": "estimators.loading",
    "open_store": "store.reader",
    "partition_rows": "pipeline.outputs.partitioning",
    "reference_clustering": "experiments.reference",
    "regroup": "conversion.api",
    "reproduce": "experiments.reproduction",
    "sample_balanced": "pipeline.outputs.selection",
    "suspects": "pipeline.suspects",
}
__all__ = list(_MODULE_OF_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
