"""The flags of training and of the other commands: their table, parsing and writing them out."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from a2c.envs.errors import suggestion
from a2c.errors import UsageError
from a2c.experiments import BANDS, X_AXES
from a2c.experiments.suites import SUITES
from a2c.runs.folder import as_path
from a2c.runs.trust import check_imports, marked
from a2c.runtime.terminal import log_info, shell_words
from a2c.settings.allow_list import without_arguments_of
from a2c.settings.config import PUBLISH_ARGS, SETTINGS, Config, chosen_settings
from a2c.settings.files import read_settings_file
from a2c.settings.protocols import PROTOCOLS
from a2c.settings.recipes import Settings, describe_defaults, in_words, recipe_for
from a2c.settings.values import Setting, flag_of, unknown_settings

RUN_HELP = "a run folder, which stands for its agent, a folder from export, or one checkpoint file"
RUNS_HELP = "run folders, or folders with runs anywhere below them"
METRIC_HELP = "a key of progress.jsonl, eval/mean for evaluations, or for `plot`, all"
BAND_HELP = "shade the 95% interval of the mean, or the range of the seeds"
OVERVIEW = """\
Trains a synchronous, vectorised A2C agent. For example:
  {program} --env-name CartPole-v1 --num-frames 2e5
  {program} --env-name ALE/Breakout-v5 --preset turbo
  {program} play results/pong-fast/agent.pt

other commands, each with its own --help:
{commands}

presets, which replace the default of classic A2C:
  fast                  A2C that learns in fewer steps and minutes
  turbo                 replays old steps, and learns the most from each
  a3c-atari, a3c-mario  the networks and settings of the A3C scripts
  acktr, curiosity      K-FAC's natural gradient; a bonus for surprises

the flags that most runs need:
  --env-name ID         the game: a Gymnasium id, or module:Id for your own
  --preset NAME         one of the presets above
  --algo ppo            train with PPO
  --num-frames N        the steps to train for, such as 1e6
  --target-score X      stop once the agent scores this
  --num-processes N     the environments that are played at once
  --seed N              another seed gives another run
  --log-dir DIR         the folder for logs and checkpoints
  --resume RUN          continue the run in this folder
  --quiet               print only warnings and the last line"""
EPILOG = """\
Counts accept 10e6 and 1_000_000. Every flag also takes underscores.
A switch such as --clip-rewards is turned off by --no-clip-rewards.
After each default come those of other kinds of run, of which the last that fits counts:
gymnasium is any environment but an emulator, and vector, image and dict are observations.
docs/settings.md has the values of every kind and preset.
-h prints only the first screen of this help."""


class Command(NamedTuple):
    """Describes one subcommand, without importing the module that carries it out."""

    function: str  # As module:name. It takes a `StopRequest`, and then the arguments by name.
    summary: str
    positional: str | None  # "run" for one run, or "runs" for several.
    flags: tuple[Setting, ...]
    overrides: tuple[Setting, ...] = ()  # Passed on only where they are given.
    needs_out: bool = False


def _flag(name: str, kind: type, help: str, default: Any = None, **rules: Any) -> Setting:
    return Setting(name, kind, False if kind is bool else default, help, group="", **rules)


def _text(name: str, metavar: str, help: str, default: str | None = None) -> Setting:
    return _flag(name, str, help, default, metavar=metavar)


def _texts(name: str, metavar: str, help: str, *aliases: str) -> Setting:
    return _flag(name, tuple, help, (), metavar=metavar, aliases=aliases)


def _episode_flags(episodes: int) -> tuple[Setting, ...]:
    return (
        _flag("episodes", int, "whole games to play", episodes, minimum=1, maximum=1_000_000),
        _flag("deterministic", bool, "take the likeliest action, and not a sampled one"),
        _flag("seed", int, "seeds the games and the actions", 0, minimum=0, maximum=2**63 - 1),
    )


_CONFIG = _text("config", "FILE", "settings from a TOML file or a run's config.json")
TRAINING_FLAGS = {"config": _CONFIG, **SETTINGS}
_FIGURE_FLAGS = (
    _text("metric", "KEY", METRIC_HELP, "mean_score"),
    _flag("x", str, "the figure's horizontal axis", "steps", choices=X_AXES),
    _flag("band", str, BAND_HELP, "interval", choices=BANDS),
    _text("title", "TEXT", "words above the figure"),
)
_GAME = ("env_name", "env_kwargs", "env_wrapper", "world", "stage", "stages", "mario_emulator")
_IMAGES = ("preset", "frame_size", "colour", "crop", "network")
_MACHINE = ("seed", "device", "no_cuda", "num_threads", "trust", "quiet")
_PLAY_OVERRIDES = (
    *(SETTINGS[name] for name in (*_GAME, "sticky_actions", "noop_max", "max_episode_length")),
    _text("network", "module:Class", "where the run's own encoder class is now"),
    _flag("network_kwargs", dict, "any of its arguments that were unpublished", {}, metavar="JSON"),
    SETTINGS["trust"],
    SETTINGS["quiet"],
)
_AT_ONCE = _flag("num_processes", int, "games at once; one outside the emulators", minimum=1)

COMMANDS = {
    "eval": Command(
        "a2c.cli.agents:eval_command",
        "score an agent, or each run in a folder, on whole games",
        "run",
        (*_episode_flags(10), _flag("json", bool, "print JSON: an object, or a list for a folder")),
        (*_PLAY_OVERRIDES, _AT_ONCE),
    ),
    "play": Command(
        "a2c.cli.agents:play_command",
        "watch an agent in a window, or record a video",
        "run",
        (_text("video", "FILE", "write an .mp4 or a .gif, with no window"), *_episode_flags(1)),
        _PLAY_OVERRIDES,
    ),
    "sweep": Command(
        "a2c.cli.sweep:sweep_command",
        "train a run for each combination of seeds and settings",
        None,
        (
            _text("seeds", "LIST", "the seeds, such as 1,2,3 or 1-10"),
            _texts("vary", "NAME=A,B", "a setting and its values; repeat it for more settings"),
            _flag("suite", str, "train on each game of this suite", choices=tuple(SUITES)),
            _flag("jobs", int, "runs at a time, which share the cores", 1, minimum=1, maximum=1024),
            _flag("print_commands", bool, "only check and print the runs", aliases=("dry_run",)),
            _flag("index", int, "train only this run, counting from 1", minimum=1, metavar="K"),
        ),
        tuple(TRAINING_FLAGS.values()),
    ),
    "compare": Command(
        "a2c.experiments.compare:compare_command",
        "make a table of scores, with intervals across seeds",
        "runs",
        (
            _flag("at", int, "score at this step, and not at the end", minimum=1, metavar="STEPS"),
            _texts("target", "[ENV=]SCORE", "report the steps and time to it", "target_score"),
            _texts("score_range", "[ENV=]LOW,HIGH", "the scores that normalise to 0 and 1"),
            _flag("json", bool, "print a JSON list in place of the Markdown table"),
            _text("csv", "FILE", "also write the table to this .csv"),
            _text("out", "FILE", "also draw the curves to this .png, .svg or .pdf"),
            *_FIGURE_FLAGS,
        ),
    ),
    "plot": Command(
        "a2c.experiments.compare:plot_command",
        "draw learning curves, or one page of a run's health",
        "runs",
        (_text("out", "FILE", "a .png, .svg or .pdf"), *_FIGURE_FLAGS),
        needs_out=True,
    ),
    "export": Command(
        "a2c.cli.agents:export_command",
        "write an agent as ONNX, a small .pt or a model card",
        "run",
        (_text("out", "PATH", "an .onnx, a .pt, or a folder such as DIR/"), PUBLISH_ARGS),
        (*_episode_flags(10), *_PLAY_OVERRIDES, _AT_ONCE),
        needs_out=True,
    ),
    "pretrain-encoder": Command(
        "a2c.cli.pretrain_encoder:pretrain_command",
        "train an autoencoder for --encoder-from",
        None,
        (
            _text("out", "FILE", "a .pt"),
            _text("agent", "RUN", "collect images with this agent, not at random"),
            _text("screenshots", "DIR", "learn from this folder's pictures"),
            _flag("num_frames", int, "images to learn from", 20_000, minimum=2, maximum=10**9),
            _flag("epochs", int, "passes over them", 10, minimum=1, maximum=10**6),
        ),
        tuple(SETTINGS[name] for name in (*_GAME, *_IMAGES, *_MACHINE)),
        needs_out=True,
    ),
}


def parse_command(name: str, arguments: Sequence[str], program: str) -> dict[str, Any]:
    """Returns the keyword arguments for the command's function, checked and with defaults."""
    command = COMMANDS[name]
    runs = {None: "", "run": " RUN", "runs": " RUN..."}[command.positional]
    parser = Parser(f"{program} {name}", f"%(prog)s{runs} [flags]", command.summary)
    if command.positional == "run":
        parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    elif command.positional == "runs":
        parser.add_argument("runs", metavar="RUN", nargs="+", help=RUNS_HELP)
    settings = {setting.name: setting for setting in (*command.flags, *command.overrides)}
    for setting in settings.values():
        # A saved run has values of its own, in place of the defaults.
        parser.add_setting(setting, show_default=not runs or setting in command.flags)
    given = parser.parse(arguments, settings)
    if command.needs_out and "out" not in given:
        raise UsageError(f"{name} needs --out {settings['out'].metavar}, {settings['out'].help}.")
    read = {key: settings[key].read(value) for key, value in given.items() if key in settings}
    return {setting.name: setting.default for setting in command.flags} | given | read


def parse_training_flags(arguments: Sequence[str], program: str) -> Config:
    """Returns the settings that the flags choose, on top of those of any --config file."""
    commands = "\n".join(f"  {name:<22}{command.summary}" for name, command in COMMANDS.items())
    overview = OVERVIEW.format(program=program, commands=commands)
    if "-h" in arguments:
        print(f"{overview}\n\n--help lists every flag.")
        raise SystemExit(0)
    parser = Parser(program, "%(prog)s [COMMAND] [flags]", overview, EPILOG)
    for setting in TRAINING_FLAGS.values():
        parser.add_setting(setting, show_default=True)
    config = config_from_flags(parser.parse(arguments, TRAINING_FLAGS))

    # These commands of other trainers work here too, but mean something else.
    chosen = chosen_settings(config)
    if config.algo == "ppo" and "epsilon" in chosen:
        log_info("--epsilon is the share of random actions. PPO's clip range is --clip-param.")
    if config.algo == "acktr" and "lr" in chosen:
        log_info(
            f"K-FAC's rate is --lr {config.lr:g}. pytorch-a2c-ppo-acktr-gail ignores that flag "
            "and uses 0.25, which is the default here."
        )
    return config


def config_from_flags(flags: dict[str, Any]) -> Config:
    """Returns the `Config` for parsed flags, reading the file that `flags["config"]` names."""
    flags = dict(flags)
    file = flags.pop("config", None)
    if file is None:
        return Config(**flags)
    from_file, is_of_a_run = read_settings_file(as_path(file))
    if "trust" in from_file:
        raise UsageError(f"{file} sets trust, which a file cannot. Delete that, and give --trust.")
    preset, protocol = (SETTINGS[name].read(flags.get(name)) for name in ("preset", "protocol"))
    is_new_preset = preset not in (None, from_file.get("preset"))
    if is_new_preset and recipe_for([preset]).keys() <= from_file.keys():
        raise UsageError(f"{file} sets all that --preset {preset} would. Drop one of the two.")
    if is_of_a_run:
        for name in PROTOCOLS.get(protocol, ()):  # Otherwise the file would cancel the protocol.
            from_file.pop(name, None)
        if not flags.get("trust"):
            check_imports({name: from_file[name] for name in from_file.keys() - flags}, file)
        if flags.keys() >= {"env_name", "env_kwargs"}:
            from_file["unpublished_args"] = without_arguments_of(Config(**from_file), "env_kwargs")
        from_file = marked(from_file)
    return Config(**from_file | flags)


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` for `Setting`s, which takes underscores and raises `UsageError`."""

    def __init__(self, program: str, usage: str, description: str, epilog: str = "") -> None:
        super().__init__(program, usage, description, epilog, argument_default=argparse.SUPPRESS)
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.allow_abbrev = False  # An abbreviation would break when a later flag begins alike.
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Takes -1e3 as a value too.
        self._groups: dict[str, Any] = {"": self}  # The sections of --help, by title.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def add_setting(self, setting: Setting, *, show_default: bool) -> None:
        if setting.group not in self._groups:
            self._groups[setting.group] = self.add_argument_group(setting.group)
        add, dest = self._groups[setting.group].add_argument, setting.name
        flags = [flag_of(name) for name in (setting.name, *setting.aliases)]
        help = setting.help.replace("%", "%%")
        # The flags of the other commands belong to no group, and have no recipes.
        defaults = describe_defaults(setting) if setting.group else in_words(setting.default)
        if show_default and defaults not in ("", "off"):
            help += f" (default: {defaults})"
        if setting.kind is bool:
            add(*flags, dest=dest, action="store_true", help=help)
            add(*map(_opposite, flags), dest=dest, action="store_false", help=argparse.SUPPRESS)
        else:
            action = "append" if setting.kind is tuple else "store"
            add(*flags, dest=dest, action=action, metavar=setting.placeholder, help=help)

    def parse(self, arguments: Sequence[str], settings: Mapping[str, Setting]) -> dict[str, Any]:
        """Returns the values that were given, by setting name and as they were typed."""
        words = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), each) for each in arguments]
        values, left_over = self.parse_known_args(words)
        flags = [word.partition("=")[0] for word in left_over if re.match(r"--?[A-Za-z]", word)]
        if flags:  # Any other words are probably their values.
            raise unknown_settings(flags, settings)
        if left_over:
            word = left_over[0]
            before = words[words.index(word) - 1] if words.index(word) else ""
            if isinstance(vars(values).get(before.lstrip("-").replace("-", "_")), bool):
                self.error(
                    f"{before} is a switch, and takes no value. Write it alone, or write "
                    f"{_opposite(before)}"
                )
            hint = suggestion(word, COMMANDS) or (
                " A value follows its flag, as in --env-name ID, and a list is written with commas."
            )
            raise UsageError(f"unexpected {word!r}.{hint} See --help.")
        return vars(values)


def _opposite(switch: str) -> str:
    return f"--{switch[5:]}" if switch.startswith("--no-") else f"--no-{switch[2:]}"


def flags_for(settings: Settings) -> list[str]:
    """Returns the command-line words that choose these settings."""
    words = []
    for name, value in settings.items():
        setting = SETTINGS[name]
        if setting.kind is bool and value is not None:
            words.append(setting.flag if value else _opposite(setting.flag))
        elif value is not None or setting.choices or setting.kind in (int, float):
            for item in value if setting.kind is tuple else [value]:
                text = json.dumps(item) if isinstance(item, dict) else str(item)
                words += [f"{setting.flag}={text}"] if text[0] == "-" else [setting.flag, text]
    return words


def program() -> str:
    """Returns the shell words that start this program, for the commands that it prints."""
    script = sys.argv[0]
    if Path(script).name == "__main__.py":
        return shell_words([sys.executable, "-m", "a2c"])
    return shell_words([sys.executable, script] if script.endswith(".py") else [script])
