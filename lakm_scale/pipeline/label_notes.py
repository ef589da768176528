"""The note on labels that are probably spellings of one class."""

from collections import defaultdict

import numpy as np

from lakm_scale.display.escaping import to_printable

_MAX_LISTED_SPELLINGS = 3
_MAX_LABEL_CHARACTERS = 60


def build_spelling_note(labels: np.ndarray) -> str | None:
    """Return a note if any of the (n_labels,) distinct `labels` differ only in case or whitespace."""
    if labels.dtype.kind != "U":
        return None
    spellings_of_key = defaultdict(list)
    for label in labels.tolist():
        spellings_of_key["".join(label.split()).casefold()].append(label)
    groups = [spellings for spellings in spellings_of_key.values() if len(spellings) > 1]
    if not groups:
        return None
    *first, last = (to_printable(repr(label), _MAX_LABEL_CHARACTERS) for label in groups[0][:_MAX_LISTED_SPELLINGS])
    total = f" ({len(groups):,} such groups in all)" if len(groups) > 1 else ""
    return (
        f"The labels {', '.join(first)} and {last} differ only in case or spacing{total}. They count as distinct; "
        "if they mean the same, give them one spelling in the input."
    )
