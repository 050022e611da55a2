"""Finds the classes and modules that users name as text, such as `my_module:MyWrapper`.

A class's name may be followed by its arguments, as in `my_module:MyWrapper {"scale": 2}`.
`--help` reaches this module, so it imports nothing that is slow to load.
"""

import importlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from .errors import EnvSetupError, one_line, suggestion


class ClassName(str):
    """Text of the form `module:QualName` that also carries the class itself, as `cls`.

    A checkpoint saves only the text. A class that was defined in a script, a notebook or a
    function cannot be imported by its name, so the class itself travels to the workers.
    """

    cls: type

    def __new__(cls, text: str, live_class: type) -> Self:
        name = super().__new__(cls, text)
        name.cls = live_class
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassName, (str(self), self.cls)


@dataclass(frozen=True)
class ClassSpec:
    """A class, under the name that messages use, with the keyword arguments to build it with."""

    name: str
    cls: type
    kwargs: dict[str, Any]

    @classmethod
    def read(
        cls,
        given: str | type,
        base: type,
        noun: str,
        *,
        first_argument: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Reads a subclass of `base`, or its `module:Class` with an optional JSON object after it.

        `noun` says in messages what the class is for, and `first_argument` what it will be given
        before its keywords. `kwargs` are added to the JSON's.
        """
        text = name_of(given) if isinstance(given, type) else given
        name, arguments = split_arguments(text)
        found = find_class(text if isinstance(text, ClassName) else name, base, noun)
        try:
            keywords = {**json.loads(arguments or "{}"), **(kwargs or {})}
        except (ValueError, TypeError, RecursionError):
            raise EnvSetupError(
                f"the arguments of the {noun} {name}, {arguments:.80}, are not JSON of the right "
                f"""form. Write them as in '{name} {{"key": 1}}'."""
            ) from None
        signature = inspect.signature(found.__init__)  # type: ignore[misc]
        _check_arguments(f"the {noun} {name}", signature, first_argument, keywords)
        for key, each in signature.parameters.items():  # JSON has no tuples.
            takes_tuple = "tuple" in str(each.annotation).lower() or isinstance(each.default, tuple)
            if takes_tuple and isinstance(keywords.get(key), list):
                keywords[key] = tuple(keywords[key])
        return cls(name, found, keywords)


def name_of(found: Any) -> ClassName:
    """Returns the name of a class or a function. Any other object has the name of its class."""
    named = found if hasattr(found, "__qualname__") else type(found)
    return ClassName(f"{named.__module__}:{named.__qualname__}", found)


def find_function(name: Any, noun: str) -> Callable[..., Any]:
    """Imports the function `name`, unless that carries the function itself."""
    found = name.cls if isinstance(name, ClassName) else _look_up(name, noun, "function")
    if not callable(found) or isinstance(found, type):
        raise EnvSetupError(
            f"the {noun} {name} must be a function. If it is an object that can be called, pass "
            "that from Python."
        )
    return found


def find_class(name: str, base: type, noun: str) -> type:
    """Imports the class `name`. Names come from checkpoints too, so it must subclass `base`."""
    found = name.cls if isinstance(name, ClassName) else _look_up(name, noun)
    if not (isinstance(found, type) and issubclass(found, base)):
        package = base.__module__.partition(".")[0]
        public = "torch.nn" if base.__module__.startswith("torch.nn.") else package
        raise EnvSetupError(f"{name} is not a subclass of {public}.{base.__name__}.")
    return found


def _look_up(name: str, noun: str, kind: str = "class") -> object:
    module_name, _, qualified_name = name.rpartition(":")
    if not (module_name and qualified_name):
        raise EnvSetupError(
            f"write the {noun} {name!r} as module:{kind.replace('class', 'Class')}."
        )
    from_python = f"Pass the {noun}'s {kind} from Python, or move it to the top of a module."
    if "<" in qualified_name:
        where = "inside a function" if "<locals>" in qualified_name else "as a lambda"
        raise EnvSetupError(f"the {noun} {name} was defined {where}. {from_python}")
    is_script = module_name == "__main__"  # Importing a script would run it again.
    found: object = sys.modules["__main__"] if is_script else import_named_module(module_name)
    for part in qualified_name.split("."):
        if hasattr(found, part):
            found = getattr(found, part)
        elif is_script:
            raise EnvSetupError(
                f"the {noun} {name} was defined in a script or a notebook, and this program does "
                f"not define it. {from_python}"
            )
        else:
            hint = suggestion(part, dir(found)) or " Define it there, or correct the name."
            raise EnvSetupError(f"{module_name} has no {noun} {qualified_name!r}.{hint}")
    return found


def import_named_module(name: str) -> ModuleType:
    """Imports a module that is installed or that lies in the current folder."""
    parts = name.split(".")
    # Importing these can run a program, and none of them holds anything that we could use.
    if parts[0] in sys.stdlib_module_names or "__main__" in parts:
        raise EnvSetupError(f"the module {name!r} cannot hold an environment or a class of yours.")
    try:
        # The folder is added only when it is needed. Otherwise an installed package could find a
        # stranger's file there among its optional imports.
        if is_in_current_folder(parts[0]) and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # At the end, a stray file hides no library.
        return importlib.import_module(name)
    except Exception as error:
        message = f"cannot import {name!r}: {one_line(error)}"
        if isinstance(error, ModuleNotFoundError) and error.name == parts[0]:
            message += f". Install it, or run from the folder that holds {parts[0]}.py."
        raise EnvSetupError(message) from error


def is_in_current_folder(package: str) -> bool:
    """Returns whether a top-level package would be imported from the current folder."""
    if package in sys.modules:
        return False
    installed = find_spec(package)
    if installed and installed.origin:
        return False
    return PathFinder.find_spec(package, [str(Path.cwd())]) is not None


def split_arguments(text: str) -> tuple[str, str]:
    """Returns the `module:Class` that `text` begins with, and what follows it."""
    name, arguments = re.split(r"(?=[\s{(]|$)", text.strip(), maxsplit=1)
    return name, arguments.strip()


def _check_arguments(
    title: str, signature: inspect.Signature, first_argument: str | None, kwargs: dict[str, Any]
) -> None:
    leading = ["self", first_argument] if first_argument else ["self"]
    try:
        signature.bind_partial(*leading)
    except TypeError:
        raise EnvSetupError(f"{title} must take {first_argument} as its first argument.") from None
    try:
        signature.bind_partial(*leading, **kwargs)  # A misspelt name explains a missing one.
        signature.bind(*leading, **kwargs)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[len(leading) :]) or "no arguments"
        raise EnvSetupError(f"{title} takes {takes}: {error}.") from None
