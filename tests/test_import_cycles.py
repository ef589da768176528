"""No module of the package imports itself through others, not even inside a function."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("lakm_scale", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # The graph includes imports inside functions.
    assert "lakm_scale.formats.text.text_table" in imports["lakm_scale.formats.text.csv_format"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(f"Import cycle: {' <- '.join(error.args[1])}")
