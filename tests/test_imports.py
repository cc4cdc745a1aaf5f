"""The structure of the package's imports. import-linter checks the layers; see pyproject.toml."""

from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("vecpact", cache_dir=None)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    sorted_modules = list(TopologicalSorter(dependencies).static_order())  # raises CycleError
    assert sorted_modules.index("vecpact.contract.errors") < sorted_modules.index("vecpact.index.index")
