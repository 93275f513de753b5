"""Imports flow one way, and the public names are what the manual says."""

import ast
import collections
import graphlib
import re

import pytest
from support import ROOT

import ppd_icl
from ppd_icl import constructions, kernels, likelihoods
from ppd_icl.gp import priors
from ppd_icl.models import families

# A part imports from itself and from earlier lines only.
LEVELS = [
    "errors distributions",
    "support",
    "histogram",
    "bins bounds",
    "kernels likelihoods",
    "tasks",
    "gp transformer tables",
    "constructions fit datasets plots",
    "certify models",
    "solvers training evaluation stock",
    "predictor",
    "estimators",
    "validation",
    "launch",
    "experiments",
]
LEVEL = {name: i for i, line in enumerate(LEVELS) for name in line.split()}
PACKAGE = ROOT / "ppd_icl"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}
}
# The benchmark times these parts of the commands.
MODULES |= {
    f"launch.{name}": ROOT / f"launch/{name}.py"
    for name in ("picture", "query_file", "reports", "writing")
}


def imported(path):
    """The modules that a file names, inside functions and for types too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ppd_icl"):
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("ppd_icl.")
                yield name if name in MODULES else name.rpartition(".")[0]


def test_imports_flow_one_way():
    for name, path in MODULES.items():
        own, parts = name.split(".")[0], {each.split(".")[0] for each in imported(path)}
        late = {part for part in parts - {own} if LEVEL[part] >= LEVEL[own]}
        assert not late, f"{path} imports {late}"


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imported(path)) for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_no_two_classes_share_a_name():
    names = collections.Counter(
        node.name.lstrip("_")
        for path in [*PACKAGE.rglob("*.py"), *ROOT.glob("launch/*.py")]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_code_tests_which_built_in_part_or_estimator_it_was_given():
    parts = {*constructions.CONSTRUCTIONS, *kernels.KERNELS, *priors.PRIORS}
    parts |= {name.upper() for name in likelihoods.LIKELIHOODS}
    parts |= {"PPDRegressor", "PPDClassifier", "AdaptiveRegressor"}
    parts |= {"PlainModel", "AdaptiveModel"}
    studies = set(PACKAGE.glob("experiments/**/*.py"))  # They name the paper's priors.
    for path in {*PACKAGE.rglob("*.py"), *ROOT.glob("launch/*.py")} - studies:
        for node in ast.walk(ast.parse(path.read_text())):
            tested = []
            if isinstance(node, ast.Compare):
                tested = [node.left, *node.comparators]
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
                tested = node.args[1:]
            names = {ast.unparse(each).rpartition(".")[2] for each in tested}
            assert not names & parts, f"{path}:{node.lineno}"


def test_no_code_compares_the_name_of_a_construction_family_prior_or_kernel():
    tables = (
        constructions.CONSTRUCTIONS,
        families.FAMILIES,
        priors.PRIORS,
        kernels.KERNELS,
    )
    names = set().union(*tables)
    for path in [*PACKAGE.rglob("*.py"), *ROOT.glob("launch/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare | ast.MatchValue):
                words = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
                assert not words & names, f"{path}:{node.lineno}"


@pytest.mark.parametrize(
    "file",
    ["forward", "layer", "cache", "posterior", "trace", "literal", "dense", "checks"],
)
def test_evaluators_name_no_channel_of_a_construction(file):
    tree = ast.parse((PACKAGE / f"transformer/{file}.py").read_text())
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert not strings & {
        "kernel",
        "mean",
        "reduction",
        "variance",
        "a",
        "r",
        "p",
        "q",
        "z",
        "m",
        "w",
    }


def test_every_public_name_exists_is_typed_and_is_documented():
    typed = set(re.findall(r" as (\w+)", (PACKAGE / "__init__.pyi").read_text()))
    manual = (ROOT / "docs/api.md").read_text()
    assert typed == set(ppd_icl.__all__)
    for name in ppd_icl.__all__:
        assert getattr(ppd_icl, name).__doc__ and f"`{name}" in manual, name
