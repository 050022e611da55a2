"""Keeps a stranger's file from running code, by way of a module that it names.

A file may use installed packages, modules that are imported already, and modules that this user
has named to the trainer before. Those are remembered by their paths, since a stranger's module can
have the same name as one of the user's.
"""

import hashlib
import os
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from a2c.envs.classes import ClassName, is_in_current_folder, split_arguments
from a2c.errors import UsageError
from a2c.runtime.terminal import shell_words
from a2c.settings.config import NAMING_MODULES

PATH_WORDS = {"folder", "dir", "path", "file", "filename"}


class NamedByFile(str):
    """The name of an environment or a class, which a user may pass on without ever reading it."""


def marked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a file, such that they never count as the user's own words."""
    names = {
        name: NamedByFile(value) if isinstance(value, str) else tuple(map(NamedByFile, value))
        for name, value in settings.items()
        if name in NAMING_MODULES and value is not None
    }
    return dict(settings) | names


def check_names(
    given: Mapping[str, Any], in_file: Mapping[str, Any], file: object, *, trust: bool
) -> None:
    """Checks the classes and modules that a command will use, before any of them is imported.

    `given` are the user's own settings, whose modules are remembered. They replace those
    `in_file`, which may be a stranger's.
    """
    for text, module, path in _own_modules(given):
        if not isinstance(text, NamedByFile):
            _remember(path)
        elif not trust:
            _check_import(module, path, "the loaded agent")
    in_file = {name: value for name, value in in_file.items() if name not in given}
    if not trust:
        check_imports(in_file, file)
    _check_expert(given.get("expert"), in_file.get("expert"), file, trust=trust)
    _check_wrappers_write_nothing(in_file.get("env_wrapper", ()))


def check_imports(settings: Mapping[str, Any], file: object) -> None:
    for _, module, path in _own_modules(settings):
        _check_import(module, path, file)


def _check_import(module: str, path: Path, file: object) -> None:
    if module not in sys.modules and not _marker(path).exists():
        raise UsageError(
            f"{file} names the module {module!r}, and importing that would run {path}. If you "
            "trust that code, add --trust."
        )


def _check_expert(given: str | None, in_file: str | None, file: object, *, trust: bool) -> None:
    """A function has no base class to check, and even an installed one may run what it is given."""
    expert = given or in_file
    if given and not isinstance(given, NamedByFile):
        _remember(given)
    elif expert and not (trust or _marker(expert).exists()):
        raise UsageError(
            f"{file or 'the loaded agent'} names the expert {expert}. If you trust that function, "
            "add --trust."
        )


def _remember(module_file: Path | str) -> None:
    with suppress(OSError):  # Later commands then ask for --trust.
        _marker(module_file).parent.mkdir(parents=True, exist_ok=True)
        _marker(module_file).write_bytes(os.fsencode(module_file))


def _marker(module_file: Path | str) -> Path:
    """Each module has a file of its own, so runs that start together need no lock."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    digest = hashlib.sha256(os.fsencode(module_file)).hexdigest()
    return Path(state, "a2c", "trusted-modules", digest)


def _own_modules(settings: Mapping[str, Any]) -> Iterator[tuple[str, str, Path]]:
    """Yields the setting's text, the name and the file of each module that is not installed."""
    for name in NAMING_MODULES:
        value = settings.get(name) or ()
        for text in [value] if isinstance(value, str) else value:
            named = text if name == "env_name" else split_arguments(text)[0]
            for module, path in _own_files(named.rpartition(":")[0]):
                yield text, module, path


def _own_files(module: str) -> Iterator[tuple[str, Path]]:
    """Finds a module and its packages as `import_named_module` would, but imports nothing."""
    top, *parts = module.split(".")
    if not top or top == "__main__" or top in sys.stdlib_module_names:
        return
    if is_in_current_folder(top):
        spec = PathFinder.find_spec(top, [*sys.path, str(Path.cwd())])
    else:
        spec = sys.modules[top].__spec__ if sys.modules.get(top) else find_spec(top)
    if spec and spec.origin and _is_installed(top, spec.origin):
        return
    name = top
    while spec:
        if spec.has_location and spec.origin and not _is_in_site_folder(spec.origin):
            yield name, Path(spec.origin).resolve()
        if not parts:
            return
        folders = getattr(sys.modules.get(name), "__path__", spec.submodule_search_locations)
        name += f".{parts[0]}"
        spec = PathFinder.find_spec(parts.pop(0), list(folders or ()))


def _is_installed(package: str, origin: str) -> bool:
    if _is_in_site_folder(origin):
        return True
    # An editable install may bring a finder of its own.
    for finder in sys.meta_path:
        found = None if finder is PathFinder else finder.find_spec(package, None)
        if found:
            return found.origin == origin
    return False


def _is_in_site_folder(origin: str) -> bool:
    """Those are the folders that pip installs in, and any that a .pth file there adds."""
    folders = [Path(each) for each in (*site.getsitepackages(), site.getusersitepackages())]
    for listing in [file for folder in folders for file in folder.glob("*.pth")]:
        with suppress(OSError, UnicodeDecodeError):
            lines = listing.read_text("utf-8").splitlines()
            folders += [listing.parent / line.strip() for line in lines if line.strip()]
    return any(Path(origin).is_relative_to(folder) for folder in folders)


def _check_wrappers_write_nothing(wrappers: tuple[str, ...]) -> None:
    """Refuses a file that tells a library's wrapper, such as `RecordVideo`, where to write."""
    for text in (each for each in wrappers if not isinstance(each, ClassName)):
        from a2c.envs.make import WrapperSpec  # Imports Gymnasium, which --help does not need.

        wrapper = WrapperSpec.parse(text)
        names_a_path = any(PATH_WORDS & set(key.split("_")) for key in wrapper.kwargs)
        if names_a_path and wrapper.cls.__module__.startswith(("gymnasium", "stable_baselines3")):
            flags = shell_words(word for each in wrappers for word in ("--env-wrapper", each))
            raise UsageError(
                f"the checkpoint has the wrapper {wrapper.name} write files outside the run "
                f"folder. If you want that, give: {flags}"
            )
