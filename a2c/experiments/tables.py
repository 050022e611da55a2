"""Writes a comparison as Markdown, JSON or CSV."""

import csv
import io
import json
import re
from typing import Any

from a2c.experiments.comparison import Comparison, Result, median_to_target
from a2c.experiments.groups import as_text

MARKDOWN_SYNTAX = re.compile(r"[\\|*`<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])")
# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_markdown(comparison: Comparison) -> str:
    """Returns the table of groups, the table across games if there is one, and the notes."""
    when = "at the end" if comparison.step is None else f"at {comparison.step:,} steps"
    protocols = list(dict.fromkeys(filter(None, (r.protocol for r in comparison.results))))
    notes = [_protocol_note(each, protocols) for each in protocols] + comparison.notes
    groups = [
        {
            "Environment": result.group.env_name,
            "Settings": result.group.label,
            "Protocol": _protocol_cell(result.protocol, protocols),
            "Seeds": str(len(result.scores)),
            f"{comparison.metric} {when}": _number(result.mean),
            "95% interval": _interval(result.interval),
            **_target_cells(result),
        }
        for result in comparison.results
    ]
    methods = [
        {
            "Settings": aggregate.results[0].group.method,
            "Protocol": _protocol_cell(aggregate.protocol, protocols),
            "Games": str(len(aggregate.games)),
            "Runs": str(aggregate.runs),
            "IQM of normalised scores": _number(aggregate.iqm),
            "95% interval": _interval(aggregate.interval),
            "Atari-5": "" if aggregate.atari_5 is None else f"{aggregate.atari_5:.1f}%",
        }
        for aggregate in comparison.aggregates
    ]
    labels = ", ".join(result.group.label for result in comparison.results)
    omitted = [name for name in comparison.results[0].group.settings if f"{name}=" not in labels]
    if omitted:
        notes.append(f"The groups also differ in {', '.join(omitted)}. --csv gives the values.")
    blocks = [_table(groups), _table(methods), "\n".join(f"- {_escape(note)}" for note in notes)]
    return "\n\n".join(filter(None, blocks))


def to_objects(comparison: Comparison) -> list[dict[str, Any]]:
    """Returns what `compare --json` prints: one object for each group."""
    objects = []
    keys = "games", "runs", "iqm", "interval", "protocol", "atari_5"
    across_games = {
        id(result): {key: getattr(aggregate, key) for key in keys}
        for aggregate in comparison.aggregates
        for result in aggregate.results
    }
    for result in comparison.results:
        objects.append(
            {
                "env_name": result.group.env_name,
                "settings": result.group.settings,
                "seeds": [run.settings["seed"] for run in result.runs],
                "scores": result.scores,
                "scores_are_of_agents": result.is_of_agents,
                "mean": result.mean,
                "interval": result.interval,
                "runs": [str(run.folder) for run in result.runs],
                "target": result.target,
                "steps_to_target": result.steps_to_target,
                "seconds_to_target": result.seconds_to_target,
                "median_steps_to_target": median_to_target(result.steps_to_target),
                "median_seconds_to_target": median_to_target(result.seconds_to_target),
                "protocol": result.protocol,
                "across_games": across_games.get(id(result)),
            }
        )
    return objects


def to_csv(comparison: Comparison) -> str:
    """Returns the objects of `to_objects` as rows, with a column for each setting."""
    rows = []
    for group in to_objects(comparison):
        across = group.pop("across_games") or {}
        row = {"env_name": group.pop("env_name"), **group.pop("settings")}
        row |= {name: group.pop(name) for name in ("seeds", "scores", "mean")}
        row["interval_low"], row["interval_high"] = group.pop("interval") or (None, None)
        row |= group | {"iqm": across.get("iqm")}
        row["iqm_low"], row["iqm_high"] = across.get("interval") or (None, None)
        rows.append(row | {"atari_5": across.get("atari_5")})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, rows[0].keys()))
    for row in rows:
        writer.writerow(map(_cell, row.values()))
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str | tuple | dict):
        text = as_text(value)
        return f"'{text}" if text.startswith(FORMULA_STARTS) else text
    return value


def _protocol_cell(protocol: str | None, protocols: list[str]) -> str:
    """A description is too long for a cell, so the cell has the number of its note."""
    if protocol is None or len(protocols) == 1:
        return ""
    return str(protocols.index(protocol) + 1)


def _protocol_note(protocol: str, protocols: list[str]) -> str:
    number = _protocol_cell(protocol, protocols)
    return f"Protocol {number}: {protocol}." if number else f"Protocol: {protocol}."


def _target_cells(result: Result) -> dict[str, str]:
    if result.target is None:
        return {}
    steps, seconds = result.steps_to_target, result.seconds_to_target
    return {
        "Target": _number(result.target),
        "Reached by": f"{sum(each is not None for each in steps)} of {len(steps)}",
        "Median steps": _number(median_to_target(steps)),
        "Median seconds": _number(median_to_target(seconds)),
    }


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _interval(interval: list[float] | None) -> str:
    return " to ".join(map(_number, interval)) if interval else "too few seeds"


def _table(rows: list[dict[str, str]]) -> str:
    """Returns a Markdown table without its empty columns, padded for reading in a terminal."""
    titles = dict.fromkeys(title for row in rows for title in row)
    columns = []
    for title in titles:
        if not any(row.get(title) for row in rows):
            continue
        cells = [_escape(text) for text in (title, *(row.get(title, "") for row in rows))]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) for cell in (cells[0], "-" * width, *cells[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _escape(text: str) -> str:
    printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable)
