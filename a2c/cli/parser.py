"""The argument parser that every command uses."""

import argparse
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NoReturn

from a2c.errors import UsageError
from a2c.runtime.terminal import log_info
from a2c.settings.recipes import describe_defaults, in_words
from a2c.settings.unknown import usage_error
from a2c.settings.values import FALSE_WORDS, TRUE_WORDS, Setting, flag_of

# Whoever repeats one of these wants several stages, and would not notice that one was dropped.
NOT_REPEATABLE = ("world", "stage")


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` for `Setting`s, which takes underscores in flags.

    It raises one `UsageError` that explains all the words that it does not understand.
    """

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its beginning.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Takes -1e3 as a value too.
        self._opposites: dict[str, str] = {}  # Of each switch.
        self._groups: dict[str, Any] = {"": self}  # The sections of --help, by title.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def add_setting(self, setting: Setting, *, show_default: bool = True) -> None:
        """Adds the setting's flag, its aliases and, for a switch, its `--no-` form."""
        if setting.group not in self._groups:
            self._groups[setting.group] = self.add_argument_group(setting.group)
        add = self._groups[setting.group].add_argument
        names = [setting.flag, *map(flag_of, setting.aliases)]
        store: dict[str, Any] = {"action": _Store, "setting": setting, "dest": setting.name}
        help = setting.help.replace("%", "%%")
        # The flags of the other commands belong to no group, and have no recipes.
        defaults = describe_defaults(setting) if setting.group else in_words(setting.default)
        if show_default and defaults not in ("", "off"):
            help += f" (default: {defaults})"
        if setting.kind is bool:
            opposites = [opposite_flag(name) for name in names]
            add(*names, **store, nargs=0, const=True, help=help)
            add(*opposites, **store, nargs=0, const=False, help=argparse.SUPPRESS)
            self._opposites |= {name: opposite_flag(name) for name in names + opposites}
            return
        add(
            *names,
            **({"action": "append"} if setting.kind is tuple else store),
            metavar=setting.placeholder,
            help=help,
        )

    def parse(
        self,
        arguments: Sequence[str],
        explain_flag: Callable[[str], str],
        explain_word: Callable[[str], str],
    ) -> dict[str, Any]:
        """Returns the values that were given, by setting name and as they were typed.

        `explain_flag` words the problem with an unknown flag, and `explain_word` that with a word
        that belongs to no flag.
        """
        words, problems = [], []
        for typed in arguments:
            word = re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), typed)
            flag, has_value, value = word.partition("=")
            if has_value and flag in self._opposites:
                problems.append(self._explain_switch(flag, value))
            else:
                words.append(word)
        values, unknown = self.parse_known_args(words)
        if unknown:
            valued = [
                (flag, word)
                for flag, word in pairwise(words)
                if flag in self._opposites and word.lower() in TRUE_WORDS | FALSE_WORDS
            ]
            problems += [self._explain_switch(flag, word) for flag, word in valued]
            # Any other words are probably the values of unknown flags.
            problems += [explain_flag(w.partition("=")[0]) for w in unknown if _is_flag(w)]
        if unknown and not problems:
            before = next((flag for flag, word in pairwise(words) if word == unknown[0]), "")
            problem = f"unexpected {unknown[0]!r}."
            if before in self._opposites:
                problem += f" {before} is a switch, and takes no value."
            problems.append(problem + explain_word(unknown[0]))
        if problems:
            raise usage_error(problems)
        return vars(values)

    def _explain_switch(self, flag: str, value: str) -> str:
        meant = self._opposites[flag] if value.lower() in FALSE_WORDS else flag
        return f"{flag} is a switch, and takes no value. Write {meant} alone, without {value!r}."


class _Store(argparse.Action):
    """Keeps the last value of a repeated flag, and says so if an earlier one was different."""

    def __init__(self, *arguments: Any, setting: Setting, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._setting = setting

    def __call__(self, parser: Any, namespace: Any, given: Any, flag: str | None = None) -> None:
        value, setting = (self.const if self.nargs == 0 else given), self._setting
        earlier = getattr(namespace, self.dest, value)
        setattr(namespace, self.dest, value)
        with suppress(UsageError):  # A bad value matters only if it is the last.
            earlier = value if setting.read(earlier) == setting.read(value) else earlier
        if earlier == value:
            return
        repeat = f"{setting.flag} is given twice, as {earlier} and as {value}."
        if setting.name in NOT_REPEATABLE:
            raise UsageError(
                f"{repeat} Keep one. To train an agent for each, use: "
                f"sweep --vary {setting.name}={earlier},{value}"
            )
        log_info(f"{repeat} The later one counts.")


def opposite_flag(flag: str) -> str:
    """Returns the flag that undoes a switch: --no-crop for --crop, and --cuda for --no-cuda."""
    return f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))
