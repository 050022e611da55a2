"""Decides what a published agent may hold: our own settings, and a user's numbers and flags.

Any text that a user gave as an argument could be a password or a path, so it stays out unless
--publish-args names it. The setting `unpublished_args` lists the arguments that were left out, as
`env_kwargs.topic` or `env_wrapper.my:Logger.path`, so that no command plays without them.
"""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from a2c.envs.class_spec import split_arguments
from a2c.envs.errors import suggestion
from a2c.envs.wrapper_state.saved import OWN, UNPUBLISHED, Layer
from a2c.errors import UsageError
from a2c.settings.config import SETTINGS, Config
from a2c.settings.values import flag_of

SETTINGS_WITH_ARGUMENTS = (
    *("env_kwargs", "eval_env_kwargs", "network_kwargs"),
    *("env_wrapper", "objective"),
)
# These are paths that only say where the weights came from.
SOURCES = ("init_from", "encoder_from")


class AllowList:
    """Filters all that one export writes, and keeps track of what it has left out."""

    def __init__(self, named: Iterable[str] = ()) -> None:
        self._named, self._seen = set(named), set[str]()
        self.left_out: list[str] = []

    def allows(self, name: str) -> bool:
        """Returns whether the user has named this, and otherwise notes that it is left out."""
        self._seen.add(name)
        if name not in self._named and name not in self.left_out:
            self.left_out.append(name)
        return name in self._named

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a run's saved settings, or some of them, as they may be published."""
        public, lacking = dict(settings), list(settings.get("unpublished_args", ()))
        for name in filter(settings.get, SOURCES):
            if settings[name] != UNPUBLISHED and not self.allows(name):
                public[name] = UNPUBLISHED
        for name in filter(settings.get, SETTINGS_WITH_ARGUMENTS):
            kept = []
            for place, arguments in _arguments_of(name, settings[name]):
                kept.append({k: v for k, v in arguments.items() if self._allows_argument(k, v)})
                lacking += [f"{place}.{key}" for key in arguments if key not in kept[-1]]
            if SETTINGS[name].takes_classes:
                public[name] = tuple(map(_with_arguments, settings[name], kept))
            else:
                public[name] = kept[0]
        if "unpublished_args" in settings:
            public["unpublished_args"] = tuple(dict.fromkeys(lacking))
        return public

    def layer(self, layer: Layer) -> Layer:
        """Returns a wrapper's state as it may be published. A library's holds only statistics."""
        return (
            layer._replace(state=self.state(layer.state, layer.name))
            if layer.kind == OWN
            else layer
        )

    def state(self, state: Any, name: str) -> Any:
        """Returns a `state_dict` with `UNPUBLISHED` in place of each entry that holds text."""
        if not holds_text(state) or (isinstance(state, str) and state == UNPUBLISHED):
            return state
        if name not in self._named and isinstance(state, Mapping) and all(map(_is_name, state)):
            return {key: self.state(entry, str(key)) for key, entry in state.items()}
        return state if self.allows(name) else UNPUBLISHED

    def check_names(self) -> None:
        """Refuses a name in --publish-args that nothing has, once everything has been filtered."""
        for name in sorted(self._named - self._seen):
            raise UsageError(
                f"--publish-args names {name!r}, and this agent has no such argument."
                f"{suggestion(name, self._seen)}"
            )

    def _allows_argument(self, name: str, value: Any) -> bool:
        self._seen.add(name)
        return not holds_text(value) or self.allows(name)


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
        value, lacking, words = getattr(config, name), [], []
        for index, (place, arguments) in enumerate(_arguments_of(name, value)):
            here = [
                x.removeprefix(f"{place}.")
                for x in config.unpublished_args
                if x.startswith(f"{place}.")
            ]
            lacking += [key for key in here if key not in arguments]
            # The advice repeats the published arguments, since the flag may replace them.
            whole = dict.fromkeys(here, "...") | dict(arguments)
            is_class = SETTINGS[name].takes_classes
            words += [
                flag_of(name),
                _with_arguments(value[index], whole) if is_class else json.dumps(whole),
            ]
        if lacking:
            raise UsageError(
                f"this agent was published without its argument {', '.join(lacking)}. Give: "
                f"{shlex.join(words)}"
            )


def without_arguments_of(config: Config, setting: str) -> tuple[str, ...]:
    """Returns `unpublished_args` for a `setting` that the user has replaced as a whole."""
    return tuple(each for each in config.unpublished_args if not each.startswith(f"{setting}."))


def _arguments_of(name: str, value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each set of arguments in a setting, with the name of its place."""
    if not SETTINGS[name].takes_classes:
        yield name, value
        return
    classes = []
    for cls, written in map(split_arguments, value):
        classes.append(cls)
        try:
            arguments = dict(json.loads(written or "{}"))
        except (ValueError, TypeError, RecursionError):
            arguments = {}  # Building the class says what is wrong with them.
        yield f"{name}.{cls}" + (f"#{n}" if (n := classes.count(cls)) > 1 else ""), arguments


def _with_arguments(text: str, arguments: Mapping[str, Any]) -> str:
    name, written = split_arguments(text)
    if not arguments:
        return name
    return (
        str(text) if json.loads(written or "{}") == arguments else f"{name} {json.dumps(arguments)}"
    )


def _is_name(key: Any) -> bool:
    """A key counts as text, unless it could be the name of an argument or of a module's weights."""
    return bool(re.fullmatch(r"[\w.]+", key)) if isinstance(key, str) else not holds_text(key)
