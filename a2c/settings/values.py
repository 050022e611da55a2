"""Reads one setting the same way from a flag, a file or Python, and explains an unknown name."""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from importlib.resources import files
from typing import Any, NamedTuple

from a2c.envs.classes import ClassName, name_of
from a2c.envs.errors import suggestion
from a2c.errors import UsageError

TRUE_WORDS, FALSE_WORDS = {"true", "yes", "on", "1"}, {"false", "no", "off", "0"}
NONE_WORDS = {"none", "null", "auto"}
# The flags of other commands than training that Python takes as keywords.
OTHER_KEYWORDS = {"video", "out", "publish_args", "episodes", "deterministic", "metric"}
FLAG_AND_WORD = re.compile(
    r"`[^`]*`|(?<![^\s(])--(?P<name>[a-z][a-z-]*)(?P<after>(?: (?!--)(?P<word>[\w.-]*\w))?)"
)


class Needs(NamedTuple):
    """What a setting has no effect without. A user who gives it all the same is told so."""

    flag: str  # In words that can follow "does nothing without".
    is_met: Callable[[Any], object]  # It takes the run's `Config`.


@dataclass(frozen=True)
class Setting:
    """The name, type, default and limits of one setting."""

    name: str
    kind: type
    default: Any
    help: str
    group: str
    minimum: float | None = None
    above: float | None = None
    below: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    pattern: tuple[str, str] | None = None  # A regular expression, and how to say it.
    aliases: tuple[str, ...] = ()
    metavar: str | None = None
    fixed: bool = False  # A resumed run cannot change it.
    saved: bool = True  # Part of what the run is, and not of one launch.
    families: tuple[str, ...] = ()  # If there are any, it is refused for all other environments.
    argument: str | None = None  # The keyword under which an emulator gets it.
    needs: Needs | None = None
    takes_classes: bool = False  # A value may be a user's class, or its name as module:Class.
    takes_functions: bool = False  # The same for a function.
    is_list: bool = False  # Commas separate its values.
    advice: str = ""  # For a value that is refused, in place of the nearest choice.

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def placeholder(self) -> str:
        return self.metavar or "|".join(self.choices) or ("N" if self.kind is int else "X")

    def read(self, value: Any) -> Any:
        """Returns `value` in the setting's type, or raises `UsageError`."""
        could_be_text = self.kind is str and not self.choices
        is_none_word = isinstance(value, str) and value.lower() in NONE_WORDS and not could_be_text
        if self.default is None and (value is None or is_none_word):
            return None
        try:
            return self._convert(value)
        except UsageError:
            raise
        except (ValueError, TypeError, ArithmeticError):
            hint = f" {self.advice}" if self.advice else suggestion(str(value), self.choices)
            raise UsageError(f"{self.flag} must be {self.allowed}, not {value!r}.{hint}") from None

    @property
    def allowed(self) -> str:
        """The values that the setting takes, in words."""
        if self.choices:
            choices = (*self.choices, "module:Class") if self.takes_classes else self.choices
            return "one of " + ", ".join(choices)
        if self.pattern:
            return self.pattern[1]
        limits = {"at least": self.minimum, "above": self.above}
        limits |= {"below": self.below, "at most": self.maximum}
        said = [f"{word} {limit:,}" for word, limit in limits.items() if limit is not None]
        return ", ".join(filter(None, [_NOUNS[self.kind], " and ".join(said)]))

    def _convert(self, value: Any) -> Any:
        if self.kind is not tuple:
            return self._convert_one(value, self.kind)
        is_several = isinstance(value, Iterable) and not isinstance(value, str | type)
        values = list(value) if is_several and not _is_class_with_kwargs(value) else [value]
        if self.is_list:
            parts = (part.strip() for each in values for part in _text(each).split(","))
            values = list(dict.fromkeys(filter(None, parts)))
        if self.choices and values == ["none"]:
            return ()
        return tuple(self._convert_one(each, str) for each in values)

    def _convert_one(self, value: Any, kind: type) -> Any:
        if (self.takes_classes and isinstance(value, type)) or (
            self.takes_functions and callable(value)
        ):
            return name_of(value)
        if self.takes_classes and self.kind is tuple and _is_class_with_kwargs(value):
            return ClassName(f"{name_of(value[0])} {json.dumps(_json_object(value[1]))}", value[0])
        if self.takes_classes and callable(value):
            arguments = "as a pair (Class, {...})" if self.kind is tuple else "in network_kwargs"
            raise UsageError(
                f"{self.name} takes a class, and not a {type(value).__name__} object, because a "
                f"checkpoint must be able to build it again. Give its arguments {arguments}."
            )
        result = _READERS[kind](value)
        if (self.takes_classes or self.takes_functions) and ":" in result:
            return result
        if self.choices:
            result = result.lower().replace("_", "-")
        valid = (
            (self.minimum is None or result >= self.minimum)
            and (self.above is None or result > self.above)
            and (self.below is None or result < self.below)
            and (self.maximum is None or result <= self.maximum)
            and (not self.choices or result in self.choices)
            and (not self.pattern or re.fullmatch(self.pattern[0], result))
        )
        if not valid:
            raise ValueError
        return result


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_python(message: str, settings: Mapping[str, Setting]) -> str:
    """Rewrites each flag in a message, with any value after it, as an argument of `Config`.

    A flag of no setting stays, and so does a command in backticks.
    """

    def rewritten(match: re.Match[str]) -> str:
        name, after, word = (match["name"] or "").replace("-", "_"), match["after"], match["word"]
        opposite = name.removeprefix("no_")
        if name == "help":
            return f"help(a2c.Config){after}"
        if name in OTHER_KEYWORDS:
            return f"{name}{after}"
        if name not in settings:
            return f"{opposite}=False{after}" if opposite in settings else match[0]
        if settings[name].kind is bool:
            return f"{name}=None" if word == "auto" else f"{name}=True{after}"
        if word and re.fullmatch(r"-?\d[\d.e-]*", word):
            return f"{name}={word}"
        return f"{name}={word!r}" if word in settings[name].choices else f"{name}{after}"

    return FLAG_AND_WORD.sub(rewritten, message)


def unknown_settings(names: Iterable[str], known: Collection[str]) -> UsageError:
    """Returns one error for all the `names`, with a line for each."""
    return UsageError("\n  ".join(explain(name, known) for name in dict.fromkeys(names)))


def explain(typed: str, known: Collection[str]) -> str:
    """Says that a flag or a setting's name is unknown, and what to write in its place."""
    name = typed.lstrip("-").replace("-", "_").lower()
    # Only a very close name is offered, since taking num_steps for num_stages would ruin a run.
    nearest = get_close_matches(name, known, n=1, cutoff=0.85)
    advice = f"Did you mean {flag_of(nearest[0])}?" if nearest else "--help lists them all."
    table = files("a2c.settings").joinpath("other_trainers.toml").read_text("utf-8")
    for their_names, text in tomllib.loads(table).items():
        our_names = {flag.replace("-", "_") for flag in re.findall(r"--(?:no-)?([\w-]+)", text)}
        if name in their_names.split() and our_names.issubset(known):
            advice = text
    if typed.startswith("-"):
        return f"unknown flag {typed}. {advice}"
    as_keys = re.sub(r"--(?!help)([\w-]+)", lambda flag: flag[1].replace("-", "_"), advice)
    return f"unknown setting {typed}. {as_keys}"


def _is_class_with_kwargs(value: Any) -> bool:
    match value:
        case [type(), Mapping()]:
            return True
    return False


def _whole_number(value: Any) -> int:
    number = Decimal(str(value))  # Exact for "10e6" and for a long seed alike.
    if number.adjusted() > 30 or number != number.to_integral_value():
        raise ValueError
    return int(number)


def _number(value: Any) -> float:
    number = float(str(value))
    if not math.isfinite(number):
        raise ValueError
    return number


def _boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in TRUE_WORDS | FALSE_WORDS:
        raise ValueError
    return word in TRUE_WORDS


def _text(value: Any) -> str:
    text = os.fspath(value)
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError
    return text


def _json_object(value: Any) -> dict[str, Any]:
    value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise ValueError
    return dict(json.loads(json.dumps(dict(value), allow_nan=False)))


_READERS: Any = {int: _whole_number, float: _number, bool: _boolean, str: _text, dict: _json_object}
_NOUNS: dict[type, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "one or more names",
    dict: 'a JSON object such as {"key": 1}',
}
