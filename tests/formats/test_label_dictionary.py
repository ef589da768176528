from unicodedata import normalize
from unittest.mock import Mock

import numpy as np
import pytest

from lakm_scale import InputError
from lakm_scale.formats.labels.encoding import LabelDictionary


def test_spellings_are_compared_across_blocks_without_reading_old_labels_again(monkeypatch):
    monkeypatch.setattr("lakm_scale.formats.labels.encoding.normalize", counted := Mock(wraps=normalize))
    dictionary = LabelDictionary(["th\xe9"], [1])
    counts = np.array([1, 0])
    for block in range(50):
        dictionary.add(np.array([f"caf\xe9 {block}"]), counts)
    assert counted.call_count == 51
    with pytest.raises(InputError, match="two Unicode forms"):
        dictionary.add(np.array(["cafe\u0301 7"]), counts)
