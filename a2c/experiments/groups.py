"""Groups the runs that differ only in their seed, and finds what tells the groups apart."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from a2c.envs.mario.ids import MarioId
from a2c.experiments.run_logs import RunLog
from a2c.runs.history import History, Source
from a2c.settings.config import HARDWARE, RUN, SETTINGS
from a2c.settings.protocols import ARGUMENT_NAMES, PROTOCOLS

T = TypeVar("T")

# These decide where a run ends and how it is scored there, and not the path that it takes.
GOALS = ("num_frames", "target_score", "target_flag_rate", "eval_deterministic", "eval_env_kwargs")
# These change neither what is learned nor its score. What counts of init_from is in `History`.
INCIDENTAL = {
    *(name for name, setting in SETTINGS.items() if setting.group in (RUN, HARDWARE)),
    *(name for name, setting in SETTINGS.items() if not setting.saved),
    *("seed", "save_sigmas", "info_keys", *GOALS),
} - {"init_encoder_only", "score_window"}
# Each of these brings many other settings with it, so it is the best name for a group.
LEADING = ("preset", "algo", "replay_method")
MOST_SETTINGS_IN_LABEL = 3
# One protocol can be asked for in several ways, so it is compared by its description.
GAME_AND_PROTOCOL = {
    *("env_name", "protocol", "max_num_frames_per_episode"),
    *PROTOCOLS["machado"],
    *ARGUMENT_NAMES.values(),
}


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    env_name: str
    runs: list[RunLog]  # In the order of their seeds.
    settings: dict[str, Any]  # Those in which any two groups of one environment differ.
    label: str  # Enough of them to tell this group from the others of its environment.
    method: str  # The same for the groups that stand for one method on several environments.


def curve_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide a run's learning curve, other than its seed and source."""
    deciding = {name: value for name, value in settings.items() if name not in INCIDENTAL}
    if _schedule_stretches(settings):
        deciding["num_frames"] = settings["num_frames"]
    return deciding


def _schedule_stretches(settings: dict[str, Any]) -> bool:
    if settings["lr_schedule"] != "imitation":
        return bool(settings["lr_schedule"] == "linear")
    # It does in a game of several stages, and only Mario's settings show that a game has one.
    mario = MarioId.parse(settings["env_name"])
    return not (mario and (mario.target or mario.random_stages or settings["stages"]))


def group_runs(runs: list[RunLog], *, by_goal: bool) -> list[Group]:
    """Returns the groups, with those of each environment together.

    `by_goal` also separates runs that end at different points, whose final scores must not be
    averaged. Their curves may be.
    """

    def key_of(run: RunLog) -> dict[str, Any]:
        return _recipe(run.settings, run.history, by_goal=by_goal)

    starts = [part for alike in split_by(runs, key_of) for part in _by_source(alike)]
    parts = [
        (members, key_of(members[0]) | {"init_from": source} | mark)
        for start, source in zip(starts, _name_sources(starts), strict=True)
        for members, mark in _with_distinct_seeds(start)
    ]
    all_names = dict.fromkeys(name for _, key in parts for name in key)
    described: list[dict[str, Any]] = [
        {name: members[0].settings.get(name) for name in all_names} | key for members, key in parts
    ]
    differing = [name for name in all_names if _splits(described, ["env_name"], name)]
    differing.sort(key=lambda name: name not in LEADING)
    # One method may start from another agent in each game, so the source counts only if it must.
    methods = [settings | {"init_from": bool(settings["init_from"])} for settings in described]
    if len(split_by(methods, lambda settings: settings)) < len(described):
        methods = described
    method_names = _fewest_names(methods, differing)
    groups = []
    for (members, _), settings, method in zip(parts, described, methods, strict=True):
        env_name, names = settings["env_name"], differing
        if len(names) > MOST_SETTINGS_IN_LABEL:
            names = _fewest_names([s for s in described if s["env_name"] == env_name], names)
        groups.append(
            Group(
                env_name,
                sorted(members, key=lambda run: run.settings["seed"]),
                {name: settings[name] for name in differing},
                _label(settings, names),
                _label(method, method_names),
            )
        )
    return sorted(groups, key=lambda g: (g.env_name, [*map(_sort_key, g.settings.values())]))


def unlike_settings(groups: list[Group], step: int | None) -> list[str]:
    """Returns a few settings in which groups differ, apart from their game and its protocol."""
    recipes = []
    for settings in (group.runs[0].settings for group in groups):
        kwargs = {k: v for k, v in settings["env_kwargs"].items() if k not in GAME_AND_PROTOCOL}
        length = {"num_frames": step or settings["num_frames"]}
        recipes.append(length | curve_settings(settings) | {"env_kwargs": kwargs})
    names = [name for name in SETTINGS if name not in GAME_AND_PROTOCOL]
    names = [name for name in names if len(split_by(recipes, methodcaller("get", name))) > 1]
    return sorted(names, key=lambda name: name not in LEADING)[:MOST_SETTINGS_IN_LABEL]


def separate_unlike_endings(groups: list[Group], metric: str) -> list[Group]:
    """Splits the groups so that a score at the end is a mean over like with like.

    Runs that have not ended get a group for each number of steps. Where some finished runs have
    their agent's score, those that have only training's get groups of their own.
    """

    def unfinished_at(run: RunLog) -> int | None:
        # A run without a row has no score to add.
        return None if run.is_finished() else run.steps or None

    def scored_by(run: RunLog) -> str | None:
        return "training" if run.is_finished() and run.agent_score(metric) is None else None

    groups = _separate(groups, "unfinished_at", unfinished_at)
    if any(run.agent_score(metric) is not None for group in groups for run in group.runs):
        groups = _separate(groups, "scored_by", scored_by)
    return groups


def _separate(groups: list[Group], name: str, value_of: Callable[[RunLog], Any]) -> list[Group]:
    """Splits off the runs for which `value_of` is not None, and shows that value as `name`."""
    if all(value_of(run) is None for group in groups for run in group.runs):
        return groups
    parts = []
    for group in groups:
        for runs in sorted(split_by(group.runs, value_of), key=lambda r: _sort_key(value_of(r[0]))):
            value = value_of(runs[0])
            settings = group.settings | {name: value}
            mark = "" if value is None else f"{name}={value}"
            label, method = (
                ", ".join(filter(None, [t, mark])) for t in (group.label, group.method)
            )
            parts.append(replace(group, runs=runs, settings=settings, label=label, method=method))
    return parts


def as_text(value: Any) -> str:
    """Returns a setting's value as --vary takes it."""
    if value is None or value == ():
        return "none"
    if isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    return value if isinstance(value, str) else _as_json(value)


def split_by(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Returns lists of the items that have equal keys. A key is anything that JSON can hold."""
    parts: dict[str, list[T]] = {}
    for item in items:
        parts.setdefault(_as_json(key(item)), []).append(item)
    return list(parts.values())


def _recipe(settings: dict[str, Any], history: History, *, by_goal: bool) -> dict[str, Any]:
    """Returns what the seeds of one group have in common."""
    goals = {name: settings[name] for name in GOALS} if by_goal else {}
    from_history = {
        "python_env": history.python_env,
        "before_resume": _before_resumes(settings, history),
        "init_from": _source_recipe(history.init_from) if history.init_from else None,
    }
    return curve_settings(settings) | goals | from_history


def _source_recipe(source: Source) -> Any:
    """Returns the same for the agents of all seeds of one earlier group."""
    if source.settings is None:
        return source.path
    path = Path(source.path)
    is_last = path.name in ("latest.pt", "agent.pt")
    is_earlier_save = path.parent.name == "checkpoints" and not is_last
    save = path.name if is_earlier_save else None
    return [save, _recipe(source.settings, source.history, by_goal=True)]


def _before_resumes(settings: dict[str, Any], history: History) -> str | None:
    """Returns text such as `lr=0.001 until 8000`, or None if no resume changed the curve."""
    changes = []
    after = curve_settings(settings) | {"python_env": history.python_env}
    for leg in reversed(history.earlier):
        # A run that is older than history.json does not say which environment it had.
        python_env = leg.python_env or after["python_env"]
        before = curve_settings(leg.settings) | {"python_env": python_env}
        if changed := [f"{n}={as_text(before[n])}" for n in before if before[n] != after.get(n)]:
            changes.append(f"{' and '.join(changed)} until {leg.frames}")
        after = before
    return "; ".join(reversed(changes)) or None


def _by_source(runs: list[RunLog]) -> list[list[RunLog]]:
    """Splits runs of one recipe by their agent of --init-from, unless each has a seed of its own.

    Runs that share an agent share its luck too, so they are no sample of the earlier group.
    """
    sources = {run.folder: source for run in runs if (source := run.history.init_from)}
    if not sources:
        return [runs]
    field = "sha256" if all(source.sha256 for source in sources.values()) else "path"
    parts = split_by(runs, lambda run: getattr(sources[run.folder], field))
    alone = [part[0] for part in parts if len(part) == 1]
    seeds = {(sources[run.folder].settings or {}).get("seed") for run in alone}
    if not alone or len(seeds) < len(alone):
        return parts
    return [alone, *(part for part in parts if len(part) > 1)]


def _name_sources(parts: list[list[RunLog]]) -> list[str | None]:
    """Returns the value of init_from to show for each part of `_by_source`."""
    named = []
    for runs in parts:
        first = min(runs, key=lambda run: run.settings["seed"])
        name, source = first.settings["init_from"], first.history.init_from
        sources = [run.history.init_from for run in runs]
        if len({each.settings["seed"] for each in sources if each and each.settings}) > 1:
            name = f"{name} and its other seeds"
        named.append((name, source.sha256 if source else None))
    # One path may have held different agents at different times.
    agents = Counter(name for name, sha in set(named) if sha)
    return [f"{name} #{sha[:8]}" if sha and agents[name] > 1 else name for name, sha in named]


def _with_distinct_seeds(runs: list[RunLog]) -> list[tuple[list[RunLog], dict[str, Any]]]:
    """Splits runs until no seed is in a part twice, and returns each part with what marks it.

    Two runs of one seed are not two samples. They are a comparison, of --num-workers for example,
    or of two versions of the code that were trained into different folders.
    """
    repeats = [same for same in split_by(runs, lambda run: run.settings["seed"]) if same[1:]]
    if not repeats:
        return [(runs, {})]
    repeated = [run.settings for same in repeats for run in same]
    names = [name for name in SETTINGS if _splits(repeated, ["seed"], name)]
    marks: list[Callable[[RunLog], dict[str, Any]]] = [
        lambda run: {name: run.settings[name] for name in names},
        lambda run: marks[0](run) | {"folder": str(run.folder.parent)},
        lambda run: {"folder": str(run.folder)},
    ]
    mark = next(m for m in marks if all(len(split_by(s, m)) == len(s) for s in repeats))
    return [(part, mark(part[0])) for part in split_by(runs, mark)]


def _label(settings: dict[str, Any], names: list[str]) -> str:
    """Returns text such as `preset=fast, lr=0.001`. A long label leaves out the defaults."""
    if len(names) > MOST_SETTINGS_IN_LABEL:
        changed = [n for n in names if n not in SETTINGS or settings[n] != SETTINGS[n].default]
        names = changed or names[:1]
    return ", ".join(f"{name}={as_text(settings[name])}" for name in names)


def _fewest_names(described: list[dict[str, Any]], names: list[str]) -> list[str]:
    """Returns those of `names` that each tell apart groups which the earlier ones do not."""
    kept = ["env_name"]
    for name in names:
        if _splits(described, kept, name):
            kept.append(name)
    return kept[1:]


def _splits(described: list[dict[str, Any]], names: list[str], name: str) -> bool:
    """Returns whether any two groups that agree in `names` differ in `name`."""
    before = split_by(described, lambda settings: [settings[n] for n in names])
    after = split_by(described, lambda settings: [settings[n] for n in [*names, name]])
    return len(after) > len(before)


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _sort_key(value: Any) -> tuple[bool, float, str]:
    is_numeric = isinstance(value, int | float)
    return value is not None, value if is_numeric else 0, as_text(value)
