"""The shape of the source. `make lint` checks the order of the packages."""

import graphlib
from pathlib import Path

import grimp

import oarlock

SOURCE = Path(oarlock.__file__).parent


def test_no_modules_import_each_other_in_a_circle():
    imports = grimp.build_graph("oarlock", exclude_type_checking_imports=True, cache_dir=None)
    graph = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Its CycleError names the circle.
    assert order.index("oarlock.errors") < order.index("oarlock.cli")


def test_no_package_has_more_than_15_modules():
    packages = [path.parent for path in SOURCE.rglob("__init__.py")]
    sizes = {package: len(list(package.glob("*.py"))) - 1 for package in packages}
    assert {package: size for package, size in sizes.items() if size > 15} == {}


def test_no_module_has_more_than_400_lines():
    lengths = {path: path.read_text().count("\n") for path in SOURCE.rglob("*.py")}
    assert {path: length for path, length in lengths.items() if length > 400} == {}
