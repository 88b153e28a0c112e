from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph("raypath", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    in_order = list(TopologicalSorter(imports).static_order())  # a cycle raises an error that lists it
    assert in_order.index("raypath.errors") < in_order.index("raypath.cli")
