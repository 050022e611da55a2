"""Draws learning curves and the spectra of features. Importing it needs matplotlib."""

import io
import math
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from a2c.experiments.groups import Group, split_by
from a2c.experiments.run_logs import RunLog, evaluation_of, read_rows
from a2c.experiments.statistics import t_margin
from a2c.runs.atomic import write_atomically
from a2c.runs.folder import RunFolder
from a2c.runtime.terminal import log_info


class XAxis(NamedTuple):
    """A choice of --x."""

    key: str  # In progress.jsonl.
    divisor: int
    label: str


class Band(NamedTuple):
    """The shaded area around a group's mean."""

    x: np.ndarray
    low: np.ndarray
    high: np.ndarray
    colour: Any


X_AXES = {
    "steps": XAxis("frames", 1, "agent steps"),
    "time": XAxis("seconds", 60, "minutes of training"),
}
BANDS = {"interval": "95% interval", "range": "range"}
MAX_POINTS_IN_MEAN = 400
MAX_COLUMNS = 4
LEGEND_WIDTH = 40  # In characters.
MAX_LEGEND_LINES = 4
LEGEND_LINE_INCHES = 0.19
EVALUATION_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1, "marker": "s", "ms": 3}
# Singular values are drawn relative to the largest, down to this.
MIN_SIGMA = 1e-4
# Titles and labels are the user's text, in which dollar signs are not mathematics.
PLAIN_TEXT: dict[Any, Any] = {"text.parse_math": False}


def _mean_curve(runs: list[RunLog], x: str, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns shared positions on the x axis [points], and each run's values there [runs, points].

    A run that stopped at its target keeps its last value, so that the best seeds neither cut the
    mean short nor drop out of it. Against time, so does any finished run. Other runs are NaN after
    their end.
    """
    series = [_series(run, x, metric) for run in runs]
    grid = np.unique(np.concatenate([at for at, _ in series]))
    grid = grid[grid >= max(at[0] for at, _ in series)]
    if len(grid) > MAX_POINTS_IN_MEAN:
        grid = np.linspace(grid[0], grid[-1], MAX_POINTS_IN_MEAN)
    heights = []
    for run, (at, values) in zip(runs, series, strict=True):
        is_held = run.is_finished() if x == "time" else run.stopped_at_target()
        heights.append(np.interp(grid, at, values, right=None if is_held else np.nan))
    return grid, np.array(heights)


@matplotlib.rc_context(PLAIN_TEXT)
def draw_curves(groups: list[Group], x: str, metric: str, band: str) -> Figure:
    """Returns a figure with a panel for each environment, and a colour for each group."""
    panels = split_by(groups, lambda group: group.env_name)
    columns = len(panels)
    if columns > 3:
        columns = min(math.ceil(math.sqrt(len(panels))), MAX_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    # A long legend goes below its panel, and makes the figure taller.
    lines = max(sum(len(textwrap.wrap(g.label, LEGEND_WIDTH)) for g in panel) for panel in panels)
    width, height = (7, 4) if len(panels) == 1 else (4.6, 3.4)
    place: dict[str, Any] = {}
    if lines > MAX_LEGEND_LINES:
        height += LEGEND_LINE_INCHES * (lines + 2)
        place = {"loc": "upper left", "bbox_to_anchor": (0, -0.2)}
    figure = Figure(figsize=(width * columns, height * rows), dpi=120, layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        legend = _draw_panel(axes, panel, _colours(groups, panel), x, metric, band)
        if legend:
            axes.legend(*zip(*legend, strict=True), frameon=False, fontsize="small", **place)
    return figure


@matplotlib.rc_context(PLAIN_TEXT)
def draw_spectra(runs: list[RunLog], x: str) -> Figure:
    """Returns a figure of the features' singular values over training, with one panel a run."""
    figure = Figure(figsize=(7, 1 + 2.2 * len(runs)), dpi=120, layout="constrained")
    column = figure.subplots(len(runs), squeeze=False, sharex=True)[:, 0]
    x_axis = X_AXES[x]
    for axes, run in zip(column, runs, strict=True):
        axes.set_title(run.folder.resolve().name, fontsize="medium")
        axes.set_ylabel("rank")
        log = read_rows(RunFolder(run.folder).progress, is_quiet=True)
        rows = [row for row in log if row.get("sigmas")]
        if not rows:
            log_info(f"{run.folder} has no sigmas yet.")
            continue
        count = min(len(row["sigmas"]) for row in rows)  # A resume can change the batch's size.
        sigmas = np.array([row["sigmas"][:count] for row in rows]).T
        shares = (sigmas / sigmas[0].clip(min=1e-30)).clip(min=MIN_SIGMA)
        positions = [row[x_axis.key] / x_axis.divisor for row in rows]
        ranks = 1 + np.arange(count)
        norm = LogNorm(MIN_SIGMA, 1)
        mesh = axes.pcolormesh(positions, ranks, shares, norm=norm, rasterized=True)
        bar = figure.colorbar(mesh, ax=axes, label="singular value / largest", format="%g")
        bar.minorticks_off()
    _label_x(column[-1], x)
    return figure


@matplotlib.rc_context(PLAIN_TEXT)
def save_figure(figure: Figure, path: Path, title: str | None) -> None:
    """Writes the figure in the format that the suffix of `path` names."""
    if title and len(figure.axes) == 1:  # A figure's title would be off the panel's centre.
        figure.axes[0].set_title(f"{title}\n{figure.axes[0].get_title()}", fontsize="medium")
    elif title:
        figure.suptitle(title)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    write_atomically(path, picture.getbuffer())
    log_info(f"Wrote {path}")


def _colours(groups: list[Group], panel: list[Group]) -> dict[str, Any]:
    """Returns a colour for each label, the same in all panels if there are enough colours."""
    palette = matplotlib.colormaps["tab10"]
    labels = list(dict.fromkeys(group.label for group in groups))
    if len(labels) > palette.N:
        labels = [group.label for group in panel]
    if len(labels) > palette.N:
        palette = matplotlib.colormaps["turbo"].resampled(len(labels))
    return {label: palette(number) for number, label in enumerate(labels)}


def _draw_panel(
    axes: Axes, groups: list[Group], colours: dict[str, Any], x: str, metric: str, band: str
) -> list[tuple[Artist, str]]:
    """Draws the groups of one environment, and returns the entries of their legend."""
    eval_metric = evaluation_of(metric)
    legend: list[tuple[Artist, str]] = []
    bands: list[Band] = []
    has_evaluations = False
    for group in groups:
        colour = colours[group.label]
        runs = [run for run in group.runs if run.curves[metric]]
        if runs:
            bands += _draw_mean(axes, runs, x, metric, band, color=colour)
            legend.append((Line2D([], [], color=colour), _legend_entry(group.label, runs)))
        for run in group.runs:
            at, values = _series(run, x, metric)
            if not len(at):
                log_info(f"{run.folder} has no {metric} yet.")
            elif len(runs) > 1:  # A dot marks where each seed ends.
                axes.plot(at, values, ".-", color=colour, alpha=0.4, lw=0.7, markevery=[-1])
        evaluated = [run for run in group.runs if run.curves[eval_metric]]
        if evaluated:
            _draw_mean(axes, evaluated, x, eval_metric, band, color=colour, **EVALUATION_STYLE)
            has_evaluations = True
    axes.set_ylim(axes.get_ylim())  # The interval of two or three seeds could dwarf the curves.
    for each in bands:
        axes.fill_between(each.x, each.low, each.high, color=each.colour, alpha=0.15, lw=0)
    if bands:
        legend.append((Patch(color="grey", alpha=0.3, lw=0), BANDS[band]))
    if has_evaluations:
        legend.append((Line2D([], [], color="grey", **EVALUATION_STYLE), "evaluation"))
    axes.set_title(groups[0].env_name, fontsize="medium")
    axes.set_ylabel(metric.replace("_", " "))
    axes.grid(alpha=0.3)
    _label_x(axes, x)
    return legend


def _legend_entry(label: str, runs: list[RunLog]) -> str:
    seeds = f"{len(runs)} seeds" if len(runs) > 1 else f"seed {runs[0].settings['seed']}"
    return f"{textwrap.fill(label, LEGEND_WIDTH)} ({seeds})" if label else seeds


def _draw_mean(
    axes: Axes, runs: list[RunLog], x: str, metric: str, band: str, **style: Any
) -> list[Band]:
    """Draws the mean over seeds, and returns any band, to be drawn once the axes are scaled."""
    if len(runs) == 1:
        grid, heights = _series(runs[0], x, metric)
    else:
        grid, heights = _mean_curve(runs, x, metric)
    mean = np.nanmean(np.atleast_2d(heights), axis=0)
    if len(grid) == 1:
        style.setdefault("marker", "o")
    axes.plot(grid, mean, **style)
    if len(runs) == 1:
        return []
    if band == "range":
        return [Band(grid, np.nanmin(heights, axis=0), np.nanmax(heights, axis=0), style["color"])]
    margin = t_margin(heights)
    return [Band(grid, mean - margin, mean + margin, style["color"])]


def _series(run: RunLog, x: str, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions on the x axis at which the run logged `metric`, and its values."""
    x_axis = X_AXES[x]
    curve = run.curves[metric]
    return getattr(curve, x_axis.key) / x_axis.divisor, curve.values


def _label_x(axes: Axes, x: str) -> None:
    axes.set_xlabel(X_AXES[x].label)
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
