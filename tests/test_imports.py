"""import-linter holds the order of the packages. This holds it inside them."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph("keepwire", cache_dir=None)
    # A package that imports its own C extension seems to import itself.
    imports = {each: graph.find_modules_directly_imported_by(each) - {each} for each in graph.modules}
    assert imports["keepwire.hub.hub"]
    TopologicalSorter(imports).prepare()  # Its CycleError names the circle.
