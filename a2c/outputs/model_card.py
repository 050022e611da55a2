"""The model card of a published agent, with the Hub's metadata for reinforcement learning.

A user's text appears only as code, with no character that could end it, or in the metadata, as an
id that has been cut down to the characters that the Hub allows.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c import __version__
from a2c.envs.class_spec import split_arguments
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.families import emulator_arguments, emulator_family
from a2c.envs.retro.game import LONGEST_GAME
from a2c.envs.screens import FRAME_SKIP
from a2c.envs.spec import FROM_PYTHON, EnvSpec
from a2c.metrics.episodes import format_score
from a2c.runtime.terminal import counted
from a2c.settings.config import HARDWARE, RUN, SETTINGS, Config, is_own_class, saved_settings

LIBRARY = "vectorised-a2c"
TASK = "reinforcement-learning"
# The keys of a result that hold the means of what the games reported.
STAT_KEY = re.compile(r"mean_.+|flag_rate.*")


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What a card says. Only `spec` may still hold a user's text that is not to be published."""

    config: Config
    spaces: EnvSpaces
    frames: int  # That the weights had trained for, or 0 if that is not known.
    env_class: str | None  # The class or the id of an environment that came from Python.
    spec: EnvSpec | None  # Of the environment that the export played in, if it could.
    result: dict[str, Any] | None  # What `eval --json` prints, and `deterministic`.
    seed: int | None  # None if `result` is the run's closing evaluation.
    changes: dict[str, Any]  # The settings that the games had in place of the run's.
    left_out: list[str]  # The names of all that is not published.
    video: str | None

    @property
    def env_name(self) -> str:
        """The environment that the score is of."""
        return str(self.result["env_name"]) if self.result else self.config.env_name


def write_card(facts: Facts, path: Path) -> None:
    """Writes the card. It uses no template, which would run a user's text, and no network."""
    from huggingface_hub import EvalResult, ModelCard, ModelCardData

    algo, name, results = facts.config.algo.upper(), facts.env_name, None
    if name == FROM_PYTHON:
        name = facts.env_class or name
    env_id = _hub_id(name)
    if result := facts.result:
        # Stable-Baselines3's cards have this form, which the Hub's leaderboards read.
        score = f"{result['mean']:.2f} +/- {result['std']:.2f}"
        names = {"task_name": TASK, "metric_name": "mean_reward", "verified": False}
        results = [EvalResult(TASK, env_id, env_id, "mean_reward", score, **names)]  # type: ignore[arg-type]
    data = ModelCardData(
        library_name=LIBRARY,
        pipeline_tag=TASK,
        tags=[env_id, "deep-reinforcement-learning", TASK, facts.config.algo, LIBRARY],
        model_name=algo if results else None,
        eval_results=results,
    )
    sections = [
        f"# {algo} agent for {_code(name)}",
        _introduction(facts),
        "## Score",
        *_score(facts),
        "## Use it",
        *_usage(facts),
        "## Settings",
        "These differ from the plain defaults. `config.json` has them all.",
        _block("json", json.dumps(_changed_settings(facts.config), indent=2)),
    ]
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n").save(path)


def _introduction(facts: Facts) -> str:
    config = facts.config
    steps = f" for {facts.frames:,} steps" if facts.frames else ""
    preset = f" and its preset {_code(config.preset)}" if config.preset else ""
    text = f"It was trained{steps} with {LIBRARY}{preset}"
    if config.env_name == FROM_PYTHON:
        text += ", in an environment that was made in Python"
        text += f": {_code(facts.env_class)}" if facts.env_class else ""
    elif config.env_name != facts.env_name:
        text += f", on {_code(config.env_name)}"
    if config.init_from:
        text += ", starting from another agent's weights"
    return f"{text}. [Watch it play]({facts.video})." if facts.video else f"{text}."


def _score(facts: Facts) -> list[str]:
    if not (result := facts.result):
        return ["These weights have not been scored, since their environment was not at hand."]
    mean, std = (format_score(result[key], 2) for key in ("mean", "std"))
    text = f"Its mean score is **{mean}**, with a standard deviation of {std}."
    if result["interval"]:
        low, high = (format_score(bound, 2) for bound in result["interval"])
        text += f" Student's 95% interval of the mean is {low} to {high}."
    else:
        text += " One game gives no interval."
    games = f"{counted(len(result['scores']), 'whole game')}, on seeds that training never uses"
    lines = {
        "Games": games if facts.seed is not None else f"{games}, at the end of the run",
        "Actions": "the likeliest" if result.get("deterministic") else "sampled from the policy",
    }
    if facts.spec:
        lines |= _protocol(facts.spec, facts.spaces)
    lines["Games cut off at a limit"] = str(int(result["cut_off"]))
    if result["env_kwargs"]:
        lines["The environment's arguments"] = _code(json.dumps(result["env_kwargs"]))
    if result["env_wrapper"]:
        lines["Wrappers, innermost first"] = ", ".join(map(_code, result["env_wrapper"]))
    if result.get("stages"):
        lines["Stages, in turn"] = _code(",".join(result["stages"]))
    for key, value in result.items():
        if STAT_KEY.fullmatch(key) and value is not None:
            lines[_code(key)] = format_score(value, 2)
    return [text, "\n".join(f"- {name}: {value}" for name, value in lines.items())]


def _protocol(spec: EnvSpec, spaces: EnvSpaces) -> dict[str, str]:
    """Reads the arguments that the environment was really made with, wherever they came from."""
    registered = spec.registration.max_episode_steps if spec.registration else None
    steps = spec.max_episode_length or spec.kwargs.get("max_episode_steps", registered)
    limit = f"{steps:,} steps" if steps and steps > 0 else "none"
    if not (family := emulator_family(spec)):
        return {"Episode limit": limit}
    given = emulator_arguments(spec, family)
    sticky, noops = given["repeat_action_probability"], given.get("noop_max", 0)
    actions = f"{spaces.actions.nvec[0]} actions" if len(spaces.actions.nvec) == 1 else "custom"
    lines = {
        "Frame skip": str(FRAME_SKIP),
        "Sticky actions": f"probability {sticky:g} on each frame" if sticky else "none",
        "No-ops at the start": f"up to {noops} frames" if noops else "none",
    }
    if family == "atari":
        kind = "full" if given["full_action_space"] else "minimal"
        lines["Action set"] = f"{kind}, {actions}"
        lines["FIRE pressed for the agent"] = "where a game waits" if given["fire_reset"] else "no"
        if frames := given["max_num_frames_per_episode"]:
            limit += f" or {frames:,} frames, whichever comes first"
    elif family == "mario":
        lines["Action set"] = f"{_code(given['action_type'])}, {actions}"
        lines["Emulator"] = _code(given["mario_emulator"])
    else:
        kind = _code(json.dumps(given["button_combos"])) if given["button_combos"] else "all"
        lines["Action set"] = f"{kind}, {actions}"
        limit = f"{min(steps, LONGEST_GAME):,} steps"
    return lines | {"Episode limit": limit}


def _usage(facts: Facts) -> list[str]:
    config, result = facts.config, facts.result or {}
    family = emulator_family(facts.spec) if facts.spec else None
    extras = [family] if family in ("mario", "retro") else []
    if facts.spec and facts.spec.kwargs.get("mario_emulator") == "retro":
        extras.append("retro")
    with_extras = f", with {' and '.join(map(_code, extras))} among its extras" if extras else ""
    text = (
        f"Install {LIBRARY} {__version__} or newer{with_extras}. Download these files, as "
        "`hf download USER/NAME --local-dir agent` does, and run this in their folder."
    )
    if modules := _own_code(facts):
        text += f" Python must also be able to import {', '.join(map(_code, modules))}."
        text += " Unless those are installed packages, read their code and add `trust=True`."
    if facts.left_out:
        text += (
            f" These were not published: {', '.join(map(_code, facts.left_out))}. A command that "
            "needs one of them as an argument names it."
        )
    changes = "".join(f", {name}={value!a}" for name, value in facts.changes.items())
    lines = ["import a2c", "", 'agent = a2c.load(".")']
    if facts.env_name == FROM_PYTHON:
        text += (
            " Then make the environment as in training, and give `agent.predict` its observations."
        )
        return [text, _block("python", "\n".join(lines))]
    likeliest = ", deterministic=True" if result["deterministic"] else ""
    extra = ', action_masks=info.get("action_mask")' if facts.spaces.has_action_masks else ""
    if config.recurrent_policy and family in ("atari", "mario"):
        extra = ', info.get("life_lost")'
    lines += [
        f"env = a2c.make_env(agent{changes})",
        "obs, info = env.reset()",
        "score, done, state = 0, False, None",
        "while not done:",
        f"    action, state = agent.predict(obs, state{extra}{likeliest})",
        "    obs, reward, terminated, truncated, info = env.step(action)",
        "    score, done = score + reward, terminated or truncated",
        "print(score)",
    ]
    games = f"{len(result['scores'])}, seed={facts.seed}{likeliest}{changes}"
    return [
        text,
        _block("python", "\n".join(lines)),
        "This plays the games of the score again:",
        _block("python", f'import a2c\n\nprint(a2c.evaluate(".", {games})["mean"])'),
    ]


def _own_code(facts: Facts) -> list[str]:
    """Returns the modules and the classes that the agent needs, other than Gymnasium's."""
    config = facts.config
    wrappers = facts.result["env_wrapper"] if facts.result else config.env_wrapper
    names = [facts.env_name.rpartition(":")[0], *(split_arguments(each)[0] for each in wrappers)]
    if is_own_class(config.network):
        names.append(config.network)
    return [name for name in names if name and not name.startswith("gymnasium.")]


def _changed_settings(config: Config) -> dict[str, Any]:
    return {
        name: value
        for name, value in saved_settings(config).items()
        if name == "env_name"
        or (value != SETTINGS[name].default and SETTINGS[name].group not in (HARDWARE, RUN))
    }


def _hub_id(env_name: str) -> str:
    """Returns the id without its module, in the form `name` or `owner/name` that the Hub needs."""
    owner, _, name = env_name.rpartition(":")[2].rpartition("/")
    owner, name = re.sub(r"(?a)[^\w-]", "_", owner), re.sub(r"(?a)[^\w.-]", "_", name)
    return f"{owner}/{name}" if owner else name


def _code(text: str) -> str:
    return f"`{_escaped(text, r'[^ -~]|[`<]')}`"


def _block(language: str, source: str) -> str:
    """`source` is JSON or Python in ASCII, so these characters occur only inside its strings."""
    return f"```{language}\n{_escaped(source, '[`<]')}\n```"


def _escaped(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda found: f"\\u{ord(found[0]):04x}", text)
