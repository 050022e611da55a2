"""The commands other than training: their flags, and the functions that carry them out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from a2c.cli.parser import Parser
from a2c.errors import UsageError
from a2c.experiments.suites import SUITES
from a2c.settings.config import PUBLISH_ARGS, SETTINGS
from a2c.settings.unknown import OUR_NAMES, explain, nearest_name
from a2c.settings.values import Setting, flag_of

RUN_HELP = "a run folder, which stands for its agent, a folder from export, or one checkpoint file"
RUNS_HELP = "run folders, or folders with runs anywhere below them"


@dataclass(frozen=True)
class Command:
    """Describes one subcommand, without importing the module that carries it out."""

    function: str  # As module:name. It takes a `StopRequest`, and then the arguments by name.
    summary: str
    positional: str | None  # "run" for one run, or "runs" for several.
    flags: tuple[Setting, ...]
    overrides: tuple[Setting, ...] = ()  # Passed on only where they are given.
    required: tuple[str, ...] = ()


def _flag(name: str, kind: type, default: Any, help: str, **rules: Any) -> Setting:
    return Setting(name, kind, default, help, group="", **rules)


def _out(help: str) -> Setting:
    return _flag("out", str, None, help, metavar="FILE")


def _episode_flags(episodes: int) -> tuple[Setting, ...]:
    return (
        _flag("episodes", int, episodes, "whole games to play", minimum=1, maximum=1_000_000),
        _flag("deterministic", bool, False, "take the likeliest action, and not a sampled one"),
        _flag("seed", int, 0, "seeds the games and the actions", minimum=0, maximum=2**63 - 1),
    )


def _training_flags(*names: str) -> tuple[Setting, ...]:
    return tuple(SETTINGS[name] for name in names)


TRAINING_FLAGS = {
    "config": _flag(
        "config", str, None, "settings from a TOML file or a run's config.json", metavar="FILE"
    ),
    **SETTINGS,
}
_METRIC = _flag(
    "metric",
    str,
    "mean_score",
    "a key of progress.jsonl, or eval/mean for the evaluations",
    metavar="KEY",
)
_FIGURE_FLAGS = (
    _flag("x", str, "steps", "the figure's horizontal axis", choices=("steps", "time")),
    _flag(
        "band",
        str,
        "interval",
        "shade the 95% interval of the mean, or the range of the seeds",
        choices=("interval", "range"),
    ),
    _flag("title", str, None, "words above the figure", metavar="TEXT"),
)
_GAME = ("env_name", "env_kwargs", "env_wrapper", "world", "stage", "stages", "mario_emulator")
_NETWORK = _flag(
    "network", str, None, "where the run's own encoder class is now", metavar="module:Class"
)
_PLAY_OVERRIDES = (
    *_training_flags(*_GAME, "sticky_actions", "noop_max", "max_episode_length"),
    _NETWORK,
    _flag(
        "network_kwargs", dict, {}, "any of its arguments that were not published", metavar="JSON"
    ),
    SETTINGS["trust"],
)
_AT_ONCE = _flag(
    "num_processes",
    int,
    None,
    "environments to play in at once; one outside the emulators",
    minimum=1,
)
_ENCODER_INPUTS = _training_flags(
    *(*_GAME, "preset", "frame_size", "colour", "crop", "network"),
    *("seed", "device", "no_cuda", "num_threads", "trust"),
)

COMMANDS = {
    "eval": Command(
        "a2c.cli.agents:eval_command",
        "score an agent, or each run in a folder, on whole games",
        "run",
        (
            *_episode_flags(episodes=10),
            _flag("json", bool, False, "print a JSON object, or a list for a folder of runs"),
        ),
        (*_PLAY_OVERRIDES, _AT_ONCE),
    ),
    "play": Command(
        "a2c.cli.agents:play_command",
        "watch an agent in a window, or record a video",
        "run",
        (
            _flag("video", str, None, "write an .mp4 or a .gif, with no window", metavar="FILE"),
            *_episode_flags(episodes=1),
        ),
        _PLAY_OVERRIDES,
    ),
    "sweep": Command(
        "a2c.cli.sweep:sweep_command",
        "train a run for each combination of seeds and settings, under --log-dir",
        None,
        (
            _flag("seeds", str, None, "the seeds, such as 1,2,3 or 1-10", metavar="LIST"),
            _flag(
                "vary",
                tuple,
                (),
                "a setting and its values; repeat it for more settings",
                metavar="NAME=A,B",
            ),
            _flag("suite", str, None, "train on each game of this suite", choices=tuple(SUITES)),
            _flag("jobs", int, 1, "runs at a time, which share the cores", minimum=1, maximum=1024),
            _flag(
                "print_commands",
                bool,
                False,
                "check the runs and print their commands, without training",
                aliases=("dry_run",),
            ),
            _flag(
                "index", int, None, "train only this run, counting from 1", minimum=1, metavar="K"
            ),
        ),
        tuple(TRAINING_FLAGS.values()),
    ),
    "compare": Command(
        "a2c.cli.compare:compare_command",
        "make a table of scores, with intervals across seeds",
        "runs",
        (
            _METRIC,
            _flag(
                "at",
                int,
                None,
                "take the score at this step, and not at the end",
                minimum=1,
                metavar="STEPS",
            ),
            _flag(
                "target",
                tuple,
                (),
                "report the steps and time to this score, or to ENV=SCORE",
                metavar="SCORE",
                aliases=("target_score",),
            ),
            _flag(
                "score_range",
                tuple,
                (),
                "the scores that normalise to 0 and 1 across games, or ENV=LOW,HIGH",
                metavar="LOW,HIGH",
            ),
            _flag("json", bool, False, "print a JSON list in place of the Markdown table"),
            _flag("csv", str, None, "also write the table to this .csv", metavar="FILE"),
            _out("also draw the curves to this .png, .svg or .pdf"),
            *_FIGURE_FLAGS,
        ),
    ),
    "plot": Command(
        "a2c.cli.compare:plot_command",
        "draw learning curves, with a band over seeds",
        "runs",
        (_out("a .png, .svg or .pdf"), _METRIC, *_FIGURE_FLAGS),
        required=("out",),
    ),
    "export": Command(
        "a2c.cli.agents:export_command",
        "write an agent as ONNX, without its training state, or as a folder to publish",
        "run",
        (
            _flag("out", str, None, "an .onnx, a .pt, or a folder such as DIR/", metavar="PATH"),
            PUBLISH_ARGS,
        ),
        (*_episode_flags(episodes=10), *_PLAY_OVERRIDES, _AT_ONCE),
        required=("out",),
    ),
    "pretrain-encoder": Command(
        "a2c.cli.pretrain_encoder:pretrain_command",
        "train an autoencoder for --encoder-from",
        None,
        (
            _out("a .pt"),
            _flag(
                "agent", str, None, "collect images with this agent, not at random", metavar="RUN"
            ),
            _flag("screenshots", str, None, "learn from this folder's pictures", metavar="DIR"),
            _flag("num_frames", int, 20_000, "images to learn from", minimum=2, maximum=10**9),
            _flag("epochs", int, 10, "passes over them", minimum=1, maximum=10**6),
        ),
        _ENCODER_INPUTS,
        required=("out",),
    ),
}


def parse_command(name: str, arguments: Sequence[str], program: str) -> dict[str, Any]:
    """Returns the keyword arguments for the command's function, checked and with defaults."""
    command = COMMANDS[name]
    settings = {setting.name: setting for setting in (*command.flags, *command.overrides)}
    runs = {None: "", "run": " RUN", "runs": " RUN..."}[command.positional]
    parser = Parser(
        prog=f"{program} {name}", usage=f"%(prog)s{runs} [flags]", description=command.summary
    )
    if command.positional == "run":
        parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    elif command.positional:
        parser.add_argument("runs", metavar="RUN", nargs="+", help=RUNS_HELP)
    for setting in settings.values():
        parser.add_setting(setting, show_default=not command.positional or setting in command.flags)
    see_help = f" See {name} --help."

    def explain_flag(flag: str) -> str:
        if name == "sweep":
            return explain(flag, settings, as_flag=True)
        meant = OUR_NAMES.get(flag.lstrip("-").replace("-", "_")) or nearest_name(flag, settings)
        hint = f" Did you mean {flag_of(meant)}?" if meant and meant in settings else see_help
        return f"{name} does not take {flag}.{hint}"

    commas = " Separate values with commas, and no spaces." if name == "sweep" else ""
    given = parser.parse(arguments, explain_flag, lambda word: commas + see_help)
    for missing in (settings[key] for key in command.required if key not in given):
        raise UsageError(f"{name} needs {missing.flag} {missing.placeholder}, {missing.help}.")
    read = {key: settings[key].read(value) for key, value in given.items() if key in settings}
    return {setting.name: setting.default for setting in command.flags} | given | read
