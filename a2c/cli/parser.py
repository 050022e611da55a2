"""argparse, with one-line errors and with underscores in flags."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from a2c.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its beginning.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Takes -1e3 as a value too.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def parse_leniently(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The values by name, and the words that were not understood."""
        dashed = [
            re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), word) for word in arguments
        ]
        values, unknown = self.parse_known_args(dashed)
        return vars(values), unknown
