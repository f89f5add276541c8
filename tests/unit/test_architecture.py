"""These tests hold the source to the rules of the architecture that import-linter cannot check."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import nbpar

PACKAGE = Path(nbpar.__file__).parent
ROOT = Path(__file__).parents[2]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


PATHS = {module_name(path): path for path in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in PATHS.items()}


def nodes(kind):
    for name, tree in TREES.items():
        yield from ((name, node) for node in ast.walk(tree) if isinstance(node, kind))


def public_classes():
    for name, tree in TREES.items():
        classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
        yield from ((name, node) for node in classes if not node.name.startswith("_"))


def imported_by(module, node):
    package = module if PATHS[module].stem == "__init__" else module.rpartition(".")[0]
    base = package.rsplit(".", node.level - 1)[0] if node.level else ""
    base = ".".join(filter(None, [base, node.module]))
    return {f"{base}.{a.name}" if f"{base}.{a.name}" in PATHS else base for a in node.names}


def test_no_import_cycle_is_hidden_in_a_function_a_type_check_or_a_string():
    graph = collections.defaultdict(set)
    for module, node in nodes(ast.ImportFrom):
        graph[module] |= imported_by(module, node)
    for module, node in nodes(ast.Constant):
        if named := re.fullmatch(r"(?:module://)?(nbpar\.[\w.]+)(?::\w+)?", str(node.value)):
            graph[module] |= {named[1]} & PATHS.keys()
    del graph["nbpar"]  # The package's face imports from every layer, but only when it is used.
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("nbpar.runtime.worker.main") < order.index("nbpar.runtime.pool.local")


def test_every_module_and_public_class_opens_with_a_sentence():
    openings = {name: ast.get_docstring(tree) for name, tree in TREES.items()}
    openings |= {f"{name}.{node.name}": ast.get_docstring(node) for name, node in public_classes()}
    assert [name for name, text in openings.items() if not re.search(r"\.(\s|$)", text or "")] == []


def test_no_two_public_classes_share_a_name():
    homes = collections.defaultdict(set)
    for module, node in public_classes():
        # The two systems' halves implement one interface.
        homes[node.name].add(re.sub(r"\.(posix|windows)\..*", "", module))
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_nothing_assigns_to_the_fields_of_a_run_from_outside():
    parts_of_a_run = re.compile(r"(^|\.)_?(run|driver|scheduler)\.(workers\.)?\w+$")
    written = [
        f"{module}: {ast.unparse(node)}"
        for module, node in nodes(ast.Attribute)
        if isinstance(node.ctx, ast.Store)
        and parts_of_a_run.search(ast.unparse(node))
        and not ast.unparse(node).startswith("STATE.")
    ]
    assert written == []


def test_the_internals_pages_name_only_files_that_exist():
    page = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/internals/*.md"))
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", page))
    assert len(paths) > 40
    assert [p for p in sorted(paths) if not ((PACKAGE / p).exists() or (ROOT / p).exists())] == []
