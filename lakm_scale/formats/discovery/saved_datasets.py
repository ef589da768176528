"""The directories that Hugging Face's `save_to_disk` writes: Arrow streams, listed in `state.json`."""

import json

from lakm_scale.errors import InputError
from lakm_scale.io.input_file import InputFile

STATE_FILE = "state.json"
INFO_FILE = "dataset_info.json"


def list_saved_shards(state_file: InputFile) -> list[str]:
    """Return the names of the shards in order. The directory may also hold the cache files of later `map` calls."""
    with state_file.open() as stream:
        text = stream.read()
    try:
        state = json.loads(text)
        names = [str(entry["filename"]) for entry in state["_data_files"]]
        is_valid = bool(names) and not state.get("_indices_data_files") and not any("/" in name for name in names)
    except ValueError, LookupError, TypeError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"{state_file.name} does not list the shards of a data set in row order. Save the data set again with "
            "save_to_disk, or give its .arrow files."
        )
    return names
