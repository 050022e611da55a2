"""Writes the model card of a published agent, with the Hub's metadata for reinforcement learning.

A user's text cannot inject Markdown or HTML. In the card's body it appears only as escaped code,
and in the metadata only as an id with the characters that the Hub allows.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c import __version__
from a2c.envs.classes import split_arguments
from a2c.envs.config import FROM_PYTHON, EnvConfig
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.frames import FRAME_SKIP
from a2c.metrics.episodes import format_score
from a2c.runtime.terminal import counted
from a2c.settings.config import HARDWARE, RUN, SETTINGS, Config, is_own_class, saved_settings

LIBRARY = "vectorised-a2c"
TASK = "reinforcement-learning"
# These keys of a result hold the means of the numbers that the games reported.
STAT_KEY = re.compile(r"mean_.+|flag_rate.*")

GAME_LOOP = """\
import a2c

agent = a2c.load(".")
env = a2c.make_env({env_arguments})
obs, info = env.reset()
score, done, state = 0, False, None
while not done:
    action, state = agent.predict({predict_arguments})
    obs, reward, terminated, truncated, info = env.step(action)
    score, done = score + reward, terminated or truncated
print(score)"""


@dataclass(frozen=True, kw_only=True)
class ModelCardInfo:
    """What a card says. Only `env_config` may still hold text that must not be published."""

    config: Config
    spaces: EnvSpaces
    frames: int  # The steps that the weights had trained for, or 0 if that is unknown.
    env_class: str | None  # The class or the id of an environment that came from Python.
    env_config: EnvConfig | None  # The environment that the export played in, if it made one.
    result: dict[str, Any] | None  # What `eval --json` prints, and `deterministic`.
    seed: int | None  # It is None if `result` is the run's closing evaluation.
    changes: dict[str, Any]  # The settings that the games had in place of the run's.
    left_out: list[str]  # The names of everything that is not published.
    video: str | None

    @property
    def env_name(self) -> str:
        """The environment in which the agent was scored."""
        return str(self.result["env_name"]) if self.result else self.config.env_name

    @property
    def family(self) -> str | None:
        """The family of the emulator that the export played in, if there was one."""
        return self.env_config.family.name if self.env_config and self.env_config.family else None


def write_card(info: ModelCardInfo, path: Path) -> None:
    """Writes the card without the Hub's Jinja template, which would run a user's text."""
    from huggingface_hub import ModelCard

    env_name = info.env_name
    if env_name == FROM_PYTHON and info.env_class:
        env_name = info.env_class
    paragraphs = [
        f"---\n{_metadata(info, _hub_id(env_name))}\n---",
        f"# {info.config.algo.upper()} agent for {_code(env_name)}",
        _introduction(info),
        "## Score",
        *_score(info),
        "## Use it",
        *_usage(info),
        "## Settings",
        "These differ from the plain defaults. `config.json` has them all.",
        _code_block("json", json.dumps(_changed_settings(info.config), indent=2)),
    ]
    ModelCard("\n\n".join(paragraphs) + "\n").save(path)


def _metadata(info: ModelCardInfo, env_id: str) -> str:
    """Returns the YAML in the form of Stable-Baselines3's cards, which the leaderboards read."""
    from huggingface_hub import EvalResult, ModelCardData

    algo = info.config.algo
    data = ModelCardData(
        library_name=LIBRARY,
        pipeline_tag=TASK,
        tags=[env_id, "deep-reinforcement-learning", TASK, algo, LIBRARY],
    )
    if info.result:
        score = EvalResult(
            task_type=TASK,
            task_name=TASK,
            dataset_type=env_id,
            dataset_name=env_id,
            metric_type="mean_reward",
            metric_name="mean_reward",
            metric_value=f"{info.result['mean']:.2f} +/- {info.result['std']:.2f}",
            verified=False,
        )
        data.model_name = algo.upper()
        data.eval_results = [score]
    return data.to_yaml()


def _introduction(info: ModelCardInfo) -> str:
    config = info.config
    steps = f" for {info.frames:,} steps" if info.frames else ""
    preset = f" and its preset {_code(config.preset)}" if config.preset else ""
    text = f"It was trained{steps} with {LIBRARY}{preset}"
    if config.env_name == FROM_PYTHON:
        text += ", in an environment that was made in Python"
        text += f": {_code(info.env_class)}" if info.env_class else ""
    elif config.env_name != info.env_name:
        text += f", on {_code(config.env_name)}"
    if config.init_from:
        text += ", starting from another agent's weights"
    return f"{text}. [Watch it play]({info.video})." if info.video else f"{text}."


def _score(info: ModelCardInfo) -> list[str]:
    result = info.result
    if not result:
        return ["These weights have not been scored, since their environment was not available."]
    text = (
        f"Its mean score is **{format_score(result['mean'], 2)}**, with a standard deviation of "
        f"{format_score(result['std'], 2)}."
    )
    if result["interval"]:
        low, high = (format_score(bound, 2) for bound in result["interval"])
        text += f" Student's 95% interval of the mean is {low} to {high}."
    else:
        text += " One game gives no interval."

    games = f"{counted(len(result['scores']), 'whole game')}, on seeds that training never uses"
    protocol = {
        "Games": games if info.seed is not None else f"{games}, at the end of the run",
        "Actions": "the likeliest" if result.get("deterministic") else "sampled from the policy",
    }
    if info.env_config:
        protocol |= _emulator_protocol(info, info.env_config)
        protocol["Episode limit"] = _episode_limit(info.env_config)
    protocol["Games cut off at a limit"] = str(int(result["cut_off"]))
    if result["env_kwargs"]:
        protocol["The environment's arguments"] = _code(json.dumps(result["env_kwargs"]))
    if result["env_wrapper"]:
        protocol["Wrappers, innermost first"] = _code_list(result["env_wrapper"])
    for key, value in result.items():
        if STAT_KEY.fullmatch(key) and value is not None:
            protocol[_code(key)] = format_score(value, 2)
    return [text, "\n".join(f"- {name}: {value}" for name, value in protocol.items())]


def _emulator_protocol(info: ModelCardInfo, env_config: EnvConfig) -> dict[str, str]:
    """Describes the arguments that an emulator was really made with, wherever they came from."""
    if not info.family:
        return {}
    arguments = env_config.emulator_arguments
    sticky = arguments.pop("repeat_action_probability")
    noops = arguments.pop("noop_max", 0)
    # As everywhere in the folder, only numbers, flags and our own settings are published.
    public = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, int | float) or (name in SETTINGS and name not in info.left_out)
    }
    nvec = info.spaces.actions.nvec
    return {
        "Frame skip": str(FRAME_SKIP),
        "Sticky actions": f"probability {sticky:g} on each frame" if sticky else "none",
        "No-ops at the start": f"up to {noops} frames" if noops else "none",
        "Action set": f"{nvec[0]} actions" if len(nvec) == 1 else "custom",
        "The emulator's other arguments": _code(json.dumps(public)),
    }


def _episode_limit(env_config: EnvConfig) -> str:
    registered = env_config.registration.max_episode_steps if env_config.registration else None
    steps = env_config.max_episode_length or env_config.kwargs.get("max_episode_steps", registered)
    return f"at most {steps:,} steps" if steps and steps > 0 else "none"


def _usage(info: ModelCardInfo) -> list[str]:
    text = _requirements(info)
    if info.result is None or info.env_name == FROM_PYTHON:
        text += (
            " Then make the environment as in training, and give `agent.predict` its observations."
        )
        return [text, _code_block("python", 'import a2c\n\nagent = a2c.load(".")')]

    changes = [f"{name}={value!a}" for name, value in info.changes.items()]
    deterministic = ["deterministic=True"] if info.result["deterministic"] else []
    predict_arguments = ["obs", "state"]
    if info.config.recurrent_policy and info.family:
        predict_arguments.append('info.get("life_lost")')
    if info.spaces.has_action_masks:
        predict_arguments.append('action_masks=info.get("action_mask")')
    game_loop = GAME_LOOP.format(
        env_arguments=", ".join(["agent", *changes]),
        predict_arguments=", ".join([*predict_arguments, *deterministic]),
    )
    episodes = len(info.result["scores"])
    evaluate_arguments = ", ".join([f'".", {episodes}, seed={info.seed}', *deterministic, *changes])
    return [
        text,
        _code_block("python", game_loop),
        "This plays the games of the score again:",
        _code_block("python", f'import a2c\n\nprint(a2c.evaluate({evaluate_arguments})["mean"])'),
    ]


def _requirements(info: ModelCardInfo) -> str:
    text = f"Install {LIBRARY} {__version__} or newer"
    extras = _extras(info)
    if extras:
        text += f", with {' and '.join(map(_code, extras))} among its extras"
    text += (
        ". Download these files, as `hf download USER/NAME --local-dir agent` does, and run this "
        "in their folder."
    )
    imports = _imports(info)
    if imports:
        text += (
            f" Python must also be able to import {_code_list(imports)}. Unless those are "
            "installed packages, read their code and add `trust=True`."
        )
    if info.left_out:
        text += (
            f" These were not published: {_code_list(info.left_out)}. A command that needs one of "
            "them as an argument names it."
        )
    return text


def _extras(info: ModelCardInfo) -> list[str]:
    """Returns the extras that the game needs. Each family but Atari has an extra of its name."""
    if info.env_config is None or info.family is None or info.family == "atari":
        return []
    # Another family's game may have been told to run on stable-retro's emulator.
    borrows_retro = "retro" in info.env_config.kwargs.values()
    return [info.family, "retro"] if borrows_retro else [info.family]


def _imports(info: ModelCardInfo) -> list[str]:
    """Returns the modules and the classes that the agent needs, other than Gymnasium's."""
    config = info.config
    env_module = info.env_name.rpartition(":")[0]
    wrappers = info.result["env_wrapper"] if info.result else config.env_wrapper
    names = [env_module, *(split_arguments(wrapper)[0] for wrapper in wrappers)]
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
    env_id = env_name.rpartition(":")[2]
    owner, _, name = env_id.rpartition("/")
    owner = re.sub(r"[^\w-]", "_", owner, flags=re.ASCII)
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    return f"{owner}/{name}" if owner else name


def _code(text: str) -> str:
    """Returns inline code. Backticks, `<` and all but printable ASCII become escapes."""
    return f"`{_escape(text, r'[^ -~]|[`<]')}`"


def _code_list(names: list[str]) -> str:
    return ", ".join(map(_code, names))


def _code_block(language: str, source: str) -> str:
    """Returns a block of JSON or Python, which must be ASCII. Only its strings need escapes."""
    return f"```{language}\n{_escape(source, '[`<]')}\n```"


def _escape(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda found: f"\\u{ord(found[0]):04x}", text)
