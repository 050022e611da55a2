"""Decides what a published agent may hold: our own settings, and a user's numbers and flags.

Any text that a user gave as an argument could be a password or a path, so it stays out unless
--publish-args names it. The setting `unpublished_args` lists the arguments that were left out, as
`env_kwargs.topic` or `env_wrapper.my:Logger.path`, so that no command plays without them.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from a2c.envs.classes import split_arguments
from a2c.envs.errors import suggestion
from a2c.envs.wrapper_state import OWN, UNPUBLISHED, Layer
from a2c.errors import UsageError
from a2c.runtime.terminal import shell_words
from a2c.settings.config import SETTINGS, Config
from a2c.settings.values import flag_of

SETTINGS_WITH_ARGUMENTS = (
    "env_kwargs",
    "eval_env_kwargs",
    "network_kwargs",
    "env_wrapper",
    "objective",
)
# These settings are paths that only say where the weights came from.
SOURCES = ("init_from", "encoder_from", "demonstrations")

# A number can be a secret too.
SECRET = re.compile(r"password|passwd|passcode|secret|(^|_)(pin|pwd)($|_)", re.IGNORECASE)


class AllowList:
    """Filters everything that one export writes, and lists in `left_out` what it has removed.

    `named` are the names in --publish-args.
    """

    def __init__(self, named: Iterable[str] = ()) -> None:
        self._named = set(named)
        self._seen: set[str] = set()
        self.left_out: list[str] = []

    def allows(self, name: str) -> bool:
        """Returns whether --publish-args has `name`. If not, the name is added to `left_out`."""
        self._seen.add(name)
        if name not in self._named and name not in self.left_out:
            self.left_out.append(name)
        return name in self._named

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a run's saved settings, or some of them, as they may be published."""
        public = dict(settings)
        for name in SOURCES:
            path = settings.get(name)
            if path and path != UNPUBLISHED and not self.allows(name):
                public[name] = UNPUBLISHED

        unpublished = list(settings.get("unpublished_args", ()))
        for name in SETTINGS_WITH_ARGUMENTS:
            if not settings.get(name):
                continue
            filtered = []
            for group in _argument_groups(name, settings[name]):
                kept = self._public_arguments(group.arguments)
                unpublished += [group.prefix + key for key in group.arguments if key not in kept]
                filtered.append(group.with_arguments(kept))
            public[name] = tuple(filtered) if SETTINGS[name].takes_classes else filtered[0]
        if "unpublished_args" in settings:
            public["unpublished_args"] = tuple(dict.fromkeys(unpublished))
        return public

    def layer(self, layer: Layer) -> Layer:
        """Returns a wrapper's saved state as it may be published."""
        if layer.kind != OWN:  # The normalisers of Gymnasium and SB3 hold only numbers.
            return layer
        return layer._replace(state=self.state(layer.state, layer.name))

    def state(self, state: Any, name: str) -> Any:
        """Returns a `state_dict` with `UNPUBLISHED` in place of each entry that holds text."""
        if not holds_text(state) or (isinstance(state, str) and state == UNPUBLISHED):
            return state
        if name not in self._named and isinstance(state, Mapping) and all(map(_is_name, state)):
            return {key: self.state(entry, str(key)) for key, entry in state.items()}
        return state if self.allows(name) else UNPUBLISHED

    def check_names(self) -> None:
        """Refuses an unknown name in --publish-args. Call it once everything has been filtered."""
        unknown = sorted(self._named - self._seen)
        if unknown:
            raise UsageError(
                f"--publish-args names {unknown[0]!r}, and this agent has no such argument."
                f"{suggestion(unknown[0], self._seen)}"
            )

    def _public_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        self._seen.update(arguments)
        return {
            name: value
            for name, value in arguments.items()
            if not (holds_text(value) or SECRET.search(name)) or self.allows(name)
        }


def holds_text(value: Any) -> bool:
    """Returns whether a value has any text in it, apart from the names in its dicts."""
    if isinstance(value, Mapping):
        return not all(map(_is_name, value)) or any(map(holds_text, value.values()))
    if isinstance(value, list | tuple | set):
        return any(map(holds_text, value))
    return isinstance(value, str | bytes)


def check_arguments_given(config: Config, *settings: str) -> None:
    """Raises `UsageError` if these settings still lack an argument that was not published."""
    for name in settings:
        missing, advice = [], []
        for group in _argument_groups(name, getattr(config, name)):
            unpublished = [
                each.removeprefix(group.prefix)
                for each in config.unpublished_args
                if each.startswith(group.prefix)
            ]
            missing += [key for key in unpublished if key not in group.arguments]
            # The advice repeats the published arguments, since the flag may replace them.
            value = group.with_arguments(dict.fromkeys(unpublished, "...") | dict(group.arguments))
            advice += [flag_of(name), value if isinstance(value, str) else json.dumps(value)]
        if missing:
            raise UsageError(
                f"this agent was published without its argument {', '.join(missing)}. Give: "
                f"{shell_words(advice)}"
            )


def without_arguments_of(config: Config, setting: str) -> tuple[str, ...]:
    """Returns `unpublished_args` for a `setting` that the user has replaced as a whole."""
    return tuple(each for each in config.unpublished_args if not each.startswith(f"{setting}."))


class _ArgumentGroup(NamedTuple):
    """The arguments of one environment, network, wrapper or objective."""

    prefix: str  # It comes before an argument's name in `unpublished_args`.
    arguments: Mapping[str, Any]
    text: str | None = None  # A wrapper or an objective is written as `module:Class {JSON}`.

    def with_arguments(self, arguments: dict[str, Any]) -> dict[str, Any] | str:
        """Returns the group as its setting spells it, with `arguments` in place of its own."""
        if self.text is None:
            return arguments
        class_name, _ = split_arguments(self.text)
        if not arguments:
            return class_name
        if arguments == self.arguments:  # Runs are compared by this text, so it keeps its spacing.
            return self.text
        return f"{class_name} {json.dumps(arguments)}"


def _argument_groups(setting: str, value: Any) -> Iterator[_ArgumentGroup]:
    if not SETTINGS[setting].takes_classes:
        yield _ArgumentGroup(f"{setting}.", value)
        return
    uses: Counter[str] = Counter()
    for text in map(str, value):
        class_name, arguments_json = split_arguments(text)
        uses[class_name] += 1
        number = f"#{uses[class_name]}" if uses[class_name] > 1 else ""
        try:
            arguments = dict(json.loads(arguments_json or "{}"))
        except (ValueError, TypeError, RecursionError):
            arguments = {}  # Building the class will say what is wrong with them.
        yield _ArgumentGroup(f"{setting}.{class_name}{number}.", arguments, text)


def _is_name(key: Any) -> bool:
    """Returns whether a dict's key is a number, or could name an argument or a weight."""
    return bool(re.fullmatch(r"[\w.]+", key)) if isinstance(key, str) else not holds_text(key)
