"""Imports run one way, and the public API stays as it is."""

import ast
import inspect
import json
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import a2c
from a2c.settings.config import SETTINGS
from tests.running import module_name, source_files

ROOT = Path(__file__).parent.parent
# A module may import from its own layer and from later ones. All others are in the last.
LAYERS = [
    ("a2c.__main__", "a2c.cli"),
    ("a2c.api", "a2c.experiments", "a2c.outputs"),
    ("a2c.startup",),
    ("a2c.trainer", "a2c.callbacks"),
    ("a2c.algorithms", "a2c.agent"),
    ("a2c.imitation", "a2c.archive.imitation", "a2c.archive.schedule"),
    ("a2c.objectives", "a2c.optim", "a2c.evaluation"),
    ("a2c.metrics", "a2c.rollouts", "a2c.archive.archive"),
    ("a2c.networks", "a2c.runs"),
    ("a2c.distributed",),
    ("a2c.runtime",),
]
# Settings word their errors for the command or for Python, so they ask this module which it is.
IN_THE_LAST_LAYER = "a2c.runtime.terminal"


def imports_by_module():
    imports = {}
    for path in source_files():
        module = module_name(path.relative_to(ROOT))
        names = imports[module] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                home = resolve_name(
                    "." * node.level + (node.module or ""), module.rpartition(".")[0]
                )
                names.update({home}, (f"{home}.{alias.name}" for alias in node.names))
    del imports["a2c.__init__"]  # It only names the public API.
    return imports


def layer(module):
    if module.startswith(IN_THE_LAST_LAYER):
        return len(LAYERS)
    return next((i for i, names in enumerate(LAYERS) if module.startswith(names)), len(LAYERS))


def test_no_module_imports_from_a_layer_above_it():
    imports = imports_by_module()
    assert [(m, name) for m in imports for name in imports[m] if layer(name) < layer(m)] == []


def test_envs_knows_nothing_of_the_trainer_or_torch():
    for module, names in imports_by_module().items():
        if module.startswith("a2c.envs"):
            others = {name.split(".")[0] for name in names if not name.startswith("a2c.envs")}
            assert not others & {"a2c", "envs", "torch"}, module


def test_there_is_no_cycle():
    assert "a2c.trainer" in list(TopologicalSorter(imports_by_module()).static_order())


def test_the_public_api_is_the_released_one():
    """Names may be added to this list, and none may ever change or go."""
    assert sorted(a2c.__all__) == [
        *("A2C", "Agent", "Callback", "Config", "Contribution", "Objective", "PPO", "RunError"),
        "UsageError",
        *("evaluate", "export", "load", "make_env", "play", "plot", "resolve", "train"),
    ]
    assert all(hasattr(a2c, name) for name in a2c.__all__)
    assert {name for name in vars(a2c.Agent) if not name.startswith("_")} == {
        *("config", "predict", "policy", "value", "action_probabilities", "obs_to_tensor"),
        *("restore_wrappers", "save", "run_dir"),
    }
    loading = "network=None, network_kwargs=None, trust=False"
    own_parts = "network=None, objectives=(), eval_env=None, trust=False"
    assert (
        parameters_of(a2c.train)
        == f"(config, env=None, *, callback=None, {own_parts}, quiet=False)"
    )
    assert parameters_of(a2c.resolve) == f"(config, env=None, *, {own_parts})"
    assert parameters_of(a2c.load) == f"(run, *, {loading})"
    assert parameters_of(a2c.evaluate) == (
        f"(agent_or_run, episodes=10, *, deterministic=False, seed=0, env=None, {loading}, "
        "**changes)"
    )
    assert (
        parameters_of(a2c.make_env)
        == "(config_or_agent_or_run, render_mode=None, *, trust=False, **changes)"
    )
    assert (
        parameters_of(a2c.export)
        == f"(agent_or_run, out, *, env=None, {loading}, publish_args=(), **options)"
    )
    assert parameters_of(a2c.play) == (
        "(agent_or_run, video=None, episodes=1, *, deterministic=False, seed=0, env=None, "
        f"{loading}, **changes)"
    )
    assert parameters_of(a2c.Agent.save) == "(self, path)"
    assert parameters_of(a2c.Agent.predict) == (
        "(self, obs, state=None, episode_start=None, deterministic=False, *, action_masks=None)"
    )
    released = json.loads((ROOT / "tests" / "fixtures" / "settings.json").read_text("utf-8"))
    assert released == json.loads(json.dumps({n: SETTINGS[n].default for n in released}))


def parameters_of(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))
