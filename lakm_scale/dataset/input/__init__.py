"""Turn classified inputs into partitions with label codes and weights.

`describe_input` opens the headers. From its result, `preview_input` and `estimate_input_resources` serve a plan, and
`prepare_input` does the work: it copies what cannot be read in place, and pairs the labels and weights with the rows.
"""

from lakm_scale.dataset.input.descriptor import InputDescriptor, describe_input, get_explicit_options
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.input.preparation import open_input, prepare_input
from lakm_scale.dataset.input.preview import estimate_input_resources, preview_input

__all__ = [
    "InputDescriptor",
    "OpenedInput",
    "describe_input",
    "estimate_input_resources",
    "get_explicit_options",
    "open_input",
    "prepare_input",
    "preview_input",
]
