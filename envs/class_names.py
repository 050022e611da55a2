"""Finds the classes and modules that users name as text, such as `my_module:MyWrapper`.

`--help` reaches this module, so it imports nothing that is slow to load.
"""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from .errors import EnvSetupError, one_line, suggestion


class ClassName(str):
    """Text of the form `module:QualName` that also carries the class itself, as `cls`.

    A checkpoint saves only the text. The live class is what lets one that was defined in a
    script, a notebook or a function be used, and be sent to the workers.
    """

    cls: type

    def __new__(cls, text: str, live_class: type) -> Self:
        name = super().__new__(cls, text)
        name.cls = live_class
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassName, (str(self), self.cls)


def name_of(cls: type) -> ClassName:
    """Returns the name under which `find_class` finds `cls`."""
    return ClassName(f"{cls.__module__}:{cls.__qualname__}", cls)


def find_class(name: str, base: type, noun: str) -> type:
    """Returns the subclass of `base` that `name` stands for, importing its module if need be.

    `noun` says in messages what the class is for, such as "wrapper". Names come from checkpoints
    too, so anything that is not a subclass of `base` is refused with `EnvSetupError`.
    """
    found = name.cls if isinstance(name, ClassName) else _look_up(name, noun)
    if not (isinstance(found, type) and issubclass(found, base)):
        package = base.__module__.partition(".")[0]
        public = "torch.nn" if base.__module__.startswith("torch.nn.") else package
        raise EnvSetupError(f"{name} is not a subclass of {public}.{base.__name__}.")
    return found


def _look_up(name: str, noun: str) -> object:
    module_name, _, qualified_name = name.rpartition(":")
    if not (module_name and qualified_name):
        raise EnvSetupError(f"write the {noun} {name!r} as module:Class.")
    from_python = f"Pass the {noun}'s class from Python, or move it to the top of a module."
    if "<locals>" in qualified_name:
        raise EnvSetupError(f"the {noun} {name} was defined inside a function. {from_python}")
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
        # Otherwise an installed package could find a stranger's file among its optional imports.
        if is_in_current_folder(parts[0]) and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # Last, so that a stray file hides no library.
        return importlib.import_module(name)
    except Exception as error:
        message = f"cannot import {name!r}: {one_line(error)}"
        if isinstance(error, ModuleNotFoundError) and error.name == parts[0]:
            message += f". Install it, or run from the folder that holds {parts[0]}.py."
        raise EnvSetupError(message) from error


def is_in_current_folder(package: str) -> bool:
    """Returns whether this is where a top-level package is to be imported from."""
    if package in sys.modules or ((spec := find_spec(package)) and spec.origin):
        return False
    return PathFinder.find_spec(package, [str(Path.cwd())]) is not None
