"""The structure of the source: layers, import cycles, error codes and public docstrings."""

import ast
import graphlib
import inspect
import re
import typing

import pytest

import averager
import averager.formats
from averager import errors
from averager.options import OPTION_SPECS
from tests.helpers import ROOT, run_python

# A module imports only from its own package and from those before it.
LAYERS = [
    *("version", "redaction", "errors", "dtypes", "records", "weighting"),
    *("storage", "tensors", "engine", "formats", "backends", "metrics", "state_dicts", "lora"),
    *("discovery", "selection", "options", "pipeline", "api", "soups", "windows", "inspection"),
    *("training", "helpers", "integrations", "__init__", "testing", "cli", "__main__"),
]
CORE_PACKAGES = re.search(r"addprefix tests/,([^)]*)", (ROOT / "Makefile").read_text())[1].split()


def get_module_parts(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ("averager", *parts) if parts[0] == "backends" else parts


TREES = {
    get_module_parts(path): ast.parse(path.read_text())
    for path in sorted([*ROOT.glob("averager/**/*.py"), *ROOT.glob("backends/**/*.py")])
}


def iter_imports(module):
    """Yield the source modules that `module` imports, including deferred and type-only imports."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names = [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = module[: -node.level] if node.level else ()
            names = [
                (*base, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names
            ]
        else:
            continue
        for name in names:
            candidates = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
            yield from [candidate for candidate in candidates if candidate in TREES][:1]


def get_layer(module):
    return "helpers" if module[1] == "backends" and "helpers" in module[2:4] else module[1]


def is_lazy_export(module, imported):
    """A framework's backend exports its helpers on first use."""
    return (get_layer(module), get_layer(imported), module[-1]) == ("backends", "helpers", "__init__")


def test_imports_follow_layers():
    violations = [
        (".".join(module), ".".join(imported))
        for module in TREES
        for imported in iter_imports(module)
        if LAYERS.index(get_layer(imported)) > LAYERS.index(get_layer(module))
        and not is_lazy_export(module, imported)
    ]
    assert not violations


def test_backends_use_only_drafts_of_the_engine():
    imports = {
        imported for module in TREES if get_layer(module) == "backends" for imported in iter_imports(module)
    }
    assert {imported[2] for imported in imports if imported[1] == "engine"} == {"draft"}


def test_modules_have_no_import_cycle():
    graph = {
        module: {imported for imported in iter_imports(module) if not is_lazy_export(module, imported)}
        for module in TREES
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_core_imports_no_framework():
    frameworks = {"torch", "paddle", "triton", "transformers", "lightning", "peft", "jax", "keras"}
    for module, tree in TREES.items():
        if get_layer(module) not in ("helpers", "integrations"):
            imported = re.findall(r"^\s*(?:from|import) (\w+)", ast.unparse(tree), re.MULTILINE)
            assert not frameworks & set(imported), module


def test_core_tests_import_no_framework():
    paths = [path for package in CORE_PACKAGES for path in ROOT.glob(f"tests/{package}/**/test_*.py")]
    modules = ", ".join(".".join(get_module_parts(path)) for path in paths)
    run_python(
        f"import sys, {modules}; assert not {{'torch', 'paddle', 'jax', 'keras'}} & sys.modules.keys()",
        cwd=ROOT,
    )


def test_every_error_has_a_code():
    error_names = {
        name for name, value in vars(errors).items() if inspect.isclass(value) and name.endswith("Error")
    }
    calls_without_code = [
        f"{'.'.join(module)}:{node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in error_names
        and "code" not in [keyword.arg for keyword in node.keywords]
    ]
    assert not calls_without_code


def test_library_loads_no_framework_and_leaves_garbage_collector_alone():
    run_python("""import gc, sys, numpy
before = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
import averager
freeze_counts = []
averager.average([{"w": numpy.ones(2)}], progress=lambda *_: freeze_counts.append(gc.get_freeze_count()))
assert (gc.isenabled(), gc.get_threshold(), *set(freeze_counts)) == before
assert not {"torch", "paddle", "llvmlite", "fsspec", "yaml"} & sys.modules.keys()""")


@pytest.mark.parametrize(
    "package, name", [(package, name) for package in (averager, averager.formats) for name in package.__all__]
)
def test_public_name_has_type_hints_and_example(package, name):
    value = getattr(package, name)
    assert name in dir(package)
    is_error_subclass = inspect.isclass(value) and issubclass(value, errors.AveragerError)
    assert value.__doc__ and (is_error_subclass or ">>> " in value.__doc__)
    members = vars(value).values() if inspect.isclass(value) else []
    for annotated in (value, *filter(inspect.isfunction, members)):
        typing.get_type_hints(annotated)


@pytest.mark.parametrize("function", [averager.average, averager.plan, averager.soup])
def test_help_lists_every_option(function):
    assert all(f"{name}: {spec.help}" in function.__doc__ for name, spec in OPTION_SPECS.items())
