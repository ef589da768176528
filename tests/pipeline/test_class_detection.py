"""The notes of a fit on predictions that are classes, and on labels that are spellings of one class."""

from functools import cache

import numpy as np
import pytest
from sklearn.datasets import load_digits

from lakm_scale import LearningAugmentedKMeans, correct_labels, corrupt
from lakm_scale.pipeline.label_notes import build_spelling_note

POINTS, DIGITS = load_digits(return_X_y=True)


@cache
def get_reference_centers():
    return LearningAugmentedKMeans(10, random_state=1).fit(POINTS).cluster_centers_


def fit_report(points, labels, **parameters):
    return LearningAugmentedKMeans(random_state=0, **parameters).fit(points, labels).report_


def has_class_note(report):
    return any("lakm correct" in note for note in report["notes"])


@pytest.mark.parametrize("error_rate", [0, 0.2])
def test_fit_on_classes_points_to_correct_labels(error_rate):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(len(DIGITS)) < error_rate, rng.integers(10, size=len(DIGITS)), DIGITS)
    labels[::20] = -1
    report = fit_report(POINTS, labels)
    assert has_class_note(report)
    assert report["predictions_helped"] is False
    assert report["passes"] == 1
    assert np.mean(correct_labels(POINTS, labels, random_state=0).labels == DIGITS) > 0.95


def test_classes_are_detected_far_from_the_origin():
    assert has_class_note(fit_report(1e6 * POINTS + 1e14, DIGITS))


def test_classes_are_detected_among_many():
    copy_indices = np.repeat(np.arange(4), len(POINTS))
    points = np.column_stack([np.tile(POINTS, (4, 1)), 500 * copy_indices])
    assert has_class_note(fit_report(points, np.tile(DIGITS, 4) + 10 * copy_indices))


def test_two_classes_are_detected():
    assert has_class_note(fit_report(POINTS, DIGITS // 5))


@pytest.mark.parametrize("kind", ["closest", "uniform", "confusion", "farthest"])
@pytest.mark.parametrize("alpha", [0.2, 0.4])
def test_noisy_clusters_are_not_classes(kind, alpha):
    report = fit_report(POINTS, corrupt(POINTS, get_reference_centers(), alpha, kind, random_state=0))
    assert not has_class_note(report)
    assert report["predictions_helped"]


def test_random_labels_and_labels_with_initial_centers_are_not_classes():
    assert not has_class_note(fit_report(POINTS, np.random.default_rng(0).permutation(DIGITS)))
    assert not has_class_note(fit_report(POINTS, DIGITS, init=get_reference_centers()))


@pytest.mark.parametrize(
    "labels", [["Cat", "cat"], ["cat", "cat "], ["new york", "newyork"], ["a\tb", "a\xa0b"], ["STRASSE", "straße"]]
)
def test_spelling_note_names_both_labels(labels):
    assert f"The labels {labels[0]!r} and {labels[1]!r} differ" in build_spelling_note(np.array([*labels, "dog"]))


def test_spelling_note_counts_groups_and_ignores_distinct_labels():
    assert "2 such groups" in build_spelling_note(np.array(["A", "B", "a", "b", "c"]))
    assert build_spelling_note(np.array(["cat", "cats", "cat_"])) is None
    assert build_spelling_note(np.arange(3)) is None


def test_both_jobs_note_spellings_and_keep_them_distinct(caplog):
    is_kept = DIGITS < 3
    labels = np.array(["zero", "one", "One "])[DIGITS[is_kept]]
    expected = "The labels 'One ' and 'one' differ only in case or spacing"
    assert expected in " ".join(fit_report(POINTS[is_kept], labels)["notes"])
    result = correct_labels(POINTS[is_kept], labels, random_state=0)
    assert expected in result.report["note"]
    assert expected in caplog.text
    assert len(result.classes) == 3
