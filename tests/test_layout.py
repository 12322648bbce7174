"""The rules of the source's layout that the import linter cannot check."""

import ast
import re
from collections import Counter

from harness import ROOT

PACKAGES = ROOT / "launcher/safelaunch", ROOT / "agent/safelaunch_agent"
TREES = {file: ast.parse(file.read_text()) for each in PACKAGES for file in each.rglob("*.py")}
FOLDERS = [each.parent for package in PACKAGES for each in package.glob("*/__init__.py")]


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert names and [name for name, count in names.items() if count > 1] == []


def test_every_folder_says_what_it_imports_and_has_its_tests():
    assert FOLDERS
    page = (ROOT / "docs/architecture.md").read_text()
    for folder in FOLDERS:
        assert "import" in ast.get_docstring(TREES[folder / "__init__.py"]), folder
        assert list((ROOT / "tests" / folder.name).glob("test_*.py")), folder
        assert f"{folder.name}/" in page, folder


def test_slurms_variables_are_read_in_one_folder():
    readers = {
        file.parent.name
        for file, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and re.match(r"S(LURM|RUN)_", str(node.value))
    }
    assert readers == {"slurm"}


def test_the_files_that_the_architecture_names_exist():
    pages = (ROOT / "docs/architecture.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    named = re.findall(r"`([\w/]+\.py)`", pages)
    roots = (*PACKAGES, ROOT)
    assert named and [n for n in named if not any((each / n).exists() for each in roots)] == []


def test_each_field_of_the_state_machines_is_written_by_one_module():
    """Namely its own: the only others that a module may assign to are those of `self`."""
    folders = {"head", "node", "recovery", "model", "diagnosis"}
    pure = {file: tree for file, tree in TREES.items() if folders & set(file.parts[-3:-1])}
    trespasses = []
    for file, tree in pure.items():
        classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
        fields = (each for node in classes for each in node.body if isinstance(each, ast.AnnAssign))
        own = {each.target.id for each in fields}
        trespasses += [
            f"{file.name}: {ast.unparse(node)}"
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if ast.unparse(node.value) != "self" and node.attr not in own
        ]
    assert pure and trespasses == []
