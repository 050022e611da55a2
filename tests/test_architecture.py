"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A module may import from its own layer and from later ones. All others are in the last.
LAYERS = [
    ("a2c.cli",),
    ("a2c.api", "a2c.launch", "a2c.tools"),
    ("a2c.build", "a2c.resuming", "a2c.plan", "a2c.sources"),
    ("a2c.trainer",),
    ("a2c.collector", "a2c.learner", "a2c.examiner"),
    ("a2c.acting", "a2c.objectives", "a2c.optim"),
]


def imports_by_module():
    imports = {}
    for path in [*ROOT.glob("a2c/**/*.py"), *ROOT.glob("envs/**/*.py")]:
        names = imports[".".join(path.relative_to(ROOT).with_suffix("").parts)] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.update({node.module}, (f"{node.module}.{alias.name}" for alias in node.names))
    del imports["a2c.__init__"]  # It only names the public API.
    return imports


def layer(module):
    return next((i for i, names in enumerate(LAYERS) if module.startswith(names)), len(LAYERS))


def test_no_module_imports_from_a_layer_above_it():
    imports = imports_by_module()
    assert [(m, name) for m in imports for name in imports[m] if layer(name) < layer(m)] == []


def test_envs_knows_nothing_of_the_trainer_or_torch():
    for module, names in imports_by_module().items():
        if module.startswith("envs"):
            assert not {name.split(".")[0] for name in names} & {"a2c", "torch"}, module


def test_there_is_no_cycle():
    assert "a2c.trainer" in list(TopologicalSorter(imports_by_module()).static_order())
