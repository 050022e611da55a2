"""Draws learning curves, a run's health and the spectra of features. It needs matplotlib."""

import io
import math
import textwrap
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, LogFormatter

from a2c.errors import UsageError
from a2c.experiments.run_logs import (
    Group,
    RunLog,
    check_logged,
    evaluation_of,
    find_runs,
    group_runs,
    read_rows,
    split_by,
    t_margin,
)
from a2c.runs.folder import RunFolder, write_atomically
from a2c.runs.output_files import output_path
from a2c.runtime.terminal import log_info, notebook
from a2c.settings.config import PathLike

MAX_POINTS_IN_MEAN = 400
LEGEND_WIDTH = 40  # In characters.
MAX_LEGEND_LINES = 4
EVALUATION_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1, "marker": "s", "ms": 3}
AGENT_STYLE: dict[str, Any] = {"linestyle": "", "marker": "*", "ms": 11, "mec": "white"}
HEALTH = [
    *("mean_score", "flag_rate", "mean_distance", "mean_stages_cleared", "entropy"),
    *("explained_variance", "mean_value", "value_loss", "policy_loss", "grad_norm"),
    *("approx_kl", "clip_fraction", "clipped_action_share", "replay_value_loss", "replay_kl"),
    *("expert_loss", "imitation_loss", "curiosity_bonus", "lr", "fps"),
]
LOGARITHMIC = ("value_loss", "replay_value_loss", "grad_norm")
# Singular values are drawn relative to the largest, down to this.
MIN_SIGMA = 1e-4


class NotebookFigure(Figure):
    """A figure that a notebook can show, even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return self.to_bytes("png")

    def to_bytes(self, format: str) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format=format)
        return picture.getvalue()


def plot_runs(
    paths: list[str], out: PathLike | None, metric: str, x: str, band: str, title: str | None
) -> Figure:
    """Reads the runs in or below `paths`, and draws them."""
    metrics = HEALTH if metric == "all" else [metric]
    runs = find_runs(paths, [*metrics, *map(evaluation_of, metrics)])
    if metric != "all":
        check_logged(runs, metric, as_number=metric != "sigmas")
    figure = draw(runs, out, metric, x, band, title)
    if notebook():
        _show_after_cell(figure)
    return figure


# Titles and labels are the user's text, in which dollar signs are not mathematics.
@matplotlib.rc_context({"text.parse_math": False})
def draw(
    runs: list[RunLog], out: PathLike | None, metric: str, x: str, band: str, title: str | None
) -> Figure:
    """Returns the figure, and writes it to any file `out`."""
    path = output_path(out, ".png", ".svg", ".pdf") if out else None
    if metric == "sigmas":
        figure = _spectra(runs, x)
    elif metric == "all":
        figure = _health(group_runs(runs), x, band)
    else:
        figure = _curves(group_runs(runs), x, metric, band)
    if title and len(figure.axes) == 1:  # A figure's title would be off the panel's centre.
        figure.axes[0].set_title(f"{title}\n{figure.axes[0].get_title()}", fontsize="medium")
    elif title:
        figure.suptitle(title)
    if path:
        write_atomically(path, figure.to_bytes(path.suffix[1:].lower()))
        log_info(f"Wrote {path}")
    return figure


def _show_after_cell(figure: Figure) -> None:
    """Shows the figure as pyplot would, unless it is the cell's value and so is shown already."""
    from IPython.display import display

    def show(cell: Any) -> None:
        notebook().events.unregister("post_run_cell", show)
        if cell.result is not figure:
            display(figure)

    notebook().events.register("post_run_cell", show)


def _colours(groups: list[Group]) -> dict[str, Any]:
    labels = dict.fromkeys(group.label for group in groups)
    palette = matplotlib.colormaps["tab10"]
    if len(labels) > palette.N:
        palette = matplotlib.colormaps["turbo"].resampled(len(labels))
    return {label: palette(number) for number, label in enumerate(labels)}


def _health(groups: list[Group], x: str, band: str) -> NotebookFigure:
    """Returns a page with a panel for each key of `HEALTH` that the runs have logged."""
    games = sorted({group.env_name for group in groups})
    if len(games) > 1:
        raise UsageError(f"a page of health is of one environment, not of {', '.join(games)}.")
    runs = [run for group in groups for run in group.runs]
    metrics = [name for name in HEALTH if any(len(run.curves[name]) for run in runs)]
    if not metrics:
        raise UsageError("these runs have logged nothing yet.")
    rows = math.ceil(len(metrics) / 3)
    figure = NotebookFigure(figsize=(10, 0.8 + 2.1 * rows), dpi=100, layout="constrained")
    figure.suptitle(games[0])
    legend: dict[str, Any] = {}
    for number, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, 3, number, sharex=figure.axes[0] if figure.axes else None)
        if metric in LOGARITHMIC:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")  # The default's labels are mathematics.
            axes.yaxis.set_minor_formatter(LogFormatter())
        having = [replace(g, runs=[r for r in g.runs if len(r.curves[metric])]) for g in groups]
        legend |= _draw_panel(axes, having, _colours(groups), x, metric, band)
        if metric == "explained_variance":  # Early values can lie far below 0.
            axes.set_ylim(-0.5, 1.05)
        axes.set_title(metric, fontsize="medium")
        axes.grid(alpha=0.3)
        _label_x(axes, x)
        if number <= len(metrics) - 3:
            axes.set_xlabel("")
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def _curves(groups: list[Group], x: str, metric: str, band: str) -> NotebookFigure:
    """Returns a figure with a panel for each environment, and a colour for each label."""
    panels = split_by(groups, lambda group: group.env_name)
    columns = len(panels) if len(panels) <= 3 else min(math.ceil(math.sqrt(len(panels))), 4)
    rows = math.ceil(len(panels) / columns)
    width, height = (7, 4) if len(panels) == 1 else (4.6, 3.4)
    lines = max(sum(len(textwrap.wrap(g.label, LEGEND_WIDTH)) for g in panel) for panel in panels)
    place: dict[str, Any] = {}
    if lines > MAX_LEGEND_LINES:  # A long legend goes below its panel, in a taller figure.
        height += 0.19 * (lines + 2)
        place = {"loc": "upper left", "bbox_to_anchor": (0, -0.2)}
    figure = NotebookFigure(figsize=(width * columns, height * rows), dpi=120, layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        legend = _draw_panel(axes, panel, _colours(groups), x, metric, band)
        if legend:
            axes.legend(legend.values(), legend.keys(), frameon=False, fontsize="small", **place)
        axes.set_title(panel[0].env_name, fontsize="medium")
        axes.set_ylabel(metric.replace("_", " ") + " in training" * (metric == "mean_score"))
        axes.grid(alpha=0.3)
        _label_x(axes, x)
    return figure


def _draw_panel(
    axes: Axes, groups: list[Group], colours: dict[str, Any], x: str, metric: str, band: str
) -> dict[str, Any]:
    """Draws the groups of one environment, and returns the artists of their legend by name."""
    legend: dict[str, Any] = {}
    evaluations = {}
    bands = []
    for group in groups:
        colour = colours[group.label]
        for run in group.runs:
            if not len(run.curves[metric]):
                log_info(f"{run.folder} has no {metric} yet.")
        runs = [run for run in group.runs if len(run.curves[metric])]
        if runs:
            grid, heights = _on_one_grid(runs, x, metric)
            marker = "o" if len(grid) == 1 else ""
            axes.plot(grid, np.nanmean(heights, axis=0), color=colour, marker=marker)
            seeds = f"{len(runs)} seeds" if len(runs) > 1 else f"seed {runs[0].settings['seed']}"
            name = f"{textwrap.fill(group.label, LEGEND_WIDTH)} ({seeds})" if group.label else seeds
            legend[name] = Line2D([], [], color=colour)
        if len(runs) > 1:
            bands.append((grid, heights, colour))
            for curve in (run.curves[metric] for run in runs):  # A dot marks where each seed ends.
                at = _position(curve, x)
                axes.plot(at, curve["value"], ".-", color=colour, alpha=0.4, lw=0.7, markevery=[-1])
        evaluated = [run for run in group.runs if len(run.curves[evaluation_of(metric)])]
        if evaluated:
            grid, heights = _on_one_grid(evaluated, x, evaluation_of(metric))
            axes.plot(grid, np.nanmean(heights, axis=0), color=colour, **EVALUATION_STYLE)
            evaluations["evaluation"] = Line2D([], [], color="grey", **EVALUATION_STYLE)
        agents = [score for run in runs if (score := run.agent_score(metric)) is not None]
        if agents:  # It may be of earlier weights, and so far from where the curve ends.
            end = max(_position(run.curves[metric], x)[-1] for run in runs)
            axes.plot(end, np.mean(agents), color=colour, **AGENT_STYLE)
            evaluations["the agent, in separate games"] = Line2D(
                [], [], color="grey", **AGENT_STYLE
            )

    axes.set_ylim(axes.get_ylim())  # The interval of two or three seeds could dwarf the curves.
    for grid, heights, colour in bands:
        name, low, high = "range", np.nanmin(heights, axis=0), np.nanmax(heights, axis=0)
        if band == "interval":
            mean, margin = np.nanmean(heights, axis=0), t_margin(heights)
            name, low, high = "95% interval", mean - margin, mean + margin
        axes.fill_between(grid, low, high, color=colour, alpha=0.15, lw=0)
        legend[name] = Patch(color="grey", alpha=0.3, lw=0)
    return legend | evaluations


def _on_one_grid(runs: list[RunLog], x: str, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns shared positions on the x axis [points], and each run's values there [runs, points].

    A finished run keeps its last value, so that the fastest seeds do not drop out of the mean. By
    steps, that holds only if it stopped at its target. Other runs are NaN after their end.
    """
    positions = [_position(run.curves[metric], x) for run in runs]
    grid = np.unique(np.concatenate(positions))
    grid = grid[grid >= max(at[0] for at in positions)]
    if len(runs) > 1 and len(grid) > MAX_POINTS_IN_MEAN:
        grid = np.linspace(grid[0], grid[-1], MAX_POINTS_IN_MEAN)
    heights = []
    for run, at in zip(runs, positions, strict=True):
        is_held = run.is_finished() if x == "time" else run.stopped_at_target()
        values = run.curves[metric]["value"]
        heights.append(np.interp(grid, at, values, right=None if is_held else np.nan))
    return grid, np.array(heights)


def _spectra(runs: list[RunLog], x: str) -> NotebookFigure:
    """Returns a figure of the features' singular values over training, with one panel a run."""
    figure = NotebookFigure(figsize=(7, 1 + 2.2 * len(runs)), dpi=120, layout="constrained")
    column = figure.subplots(len(runs), squeeze=False, sharex=True)[:, 0]
    for axes, run in zip(column, runs, strict=True):
        axes.set_title(run.folder.resolve().name, fontsize="medium")
        axes.set_ylabel("rank")
        rows = [row for row in read_rows(RunFolder(run.folder).progress) if row.get("sigmas")]
        if not rows:
            log_info(f"{run.folder} has no sigmas yet.")
            continue
        count = min(len(row["sigmas"]) for row in rows)  # A resume can change the batch's size.
        sigmas = np.array([row["sigmas"][:count] for row in rows]).T
        shares = (sigmas / sigmas[0].clip(min=1e-30)).clip(min=MIN_SIGMA)
        at, ranks = [_position(row, x) for row in rows], 1 + np.arange(count)
        mesh = axes.pcolormesh(at, ranks, shares, norm=LogNorm(MIN_SIGMA, 1), rasterized=True)
        bar = figure.colorbar(mesh, ax=axes, label="singular value / largest", format="%g")
        bar.minorticks_off()
    _label_x(column[-1], x)
    return figure


def _position(row_or_curve: Any, x: str) -> Any:
    return row_or_curve["frames"] if x == "steps" else row_or_curve["seconds"] / 60


def _label_x(axes: Axes, x: str) -> None:
    axes.set_xlabel("agent steps" if x == "steps" else "minutes of training")
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
