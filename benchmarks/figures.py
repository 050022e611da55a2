"""Redraws every figure in results/ from the files that are kept there."""

import argparse
import json
from collections import deque
from contextlib import closing
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from a2c.cli.main import main as a2c
from a2c.envs.frames import FRAME_SKIP
from a2c.envs.mario.game import ENDING_FRAMES
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.saved_env import vec_config_for
from a2c.experiments.suites import ATARI_5, atari_5
from a2c.outputs.video import Camera, Video
from benchmarks.atari_5 import PRESETS, final_scores, runs_of
from benchmarks.control import RACE, RACE_ENV
from benchmarks.record import RESULTS, records

FILM_STEPS = 240


def commands() -> dict[str, list]:
    """Returns the trainer's command for each figure, without the name of the file at its end."""
    # With so few seeds, their range says more than an interval that is wider than the scores.
    seeds = [RESULTS / "pong-fast", "--band", "range"]
    film = ["play", RESULTS / "pong-fast" / "agent.pt", "--max-episode-length", FILM_STEPS]
    return {
        "pong-fast/curve.png": ["plot", *seeds, "--x", "time", "--title", "--preset fast", "--out"],
        "pong-fast/agent.gif": [*film, "--video"],
    }


def draw_curve(axes: Axes, record: dict, colour: str = "C0") -> None:
    axes.plot(record["curve"]["steps"], record["curve"]["scores"], color=colour)
    axes.set(title=record["env_name"], xlabel="agent steps", ylabel="last 100 games")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(visible=True, alpha=0.3)


def draw_pong(out: Path) -> None:
    """Draws the learning curve of the default command."""
    figure = Figure(figsize=(7, 3.5), dpi=120, layout="constrained")
    draw_curve(figure.subplots(), records()["pong"])
    figure.savefig(out)


def draw_atari_5(out: Path) -> None:
    """Draws each run's learning curve by game, and then every agent's Atari-5 estimate."""
    figure = Figure(figsize=(10, 5), dpi=110, layout="constrained")
    *panels, bars = figure.subplots(2, 3).flat
    colours = {preset: f"C{index}" for index, preset in enumerate(PRESETS)}
    for game, axes in zip(ATARI_5, panels, strict=True):
        for preset in PRESETS:
            for record in runs_of(preset, game):
                draw_curve(axes, record, colours[preset])
    scores = final_scores()
    names = [name.strip("`").removesuffix(" network") for name in scores]
    estimates = [atari_5(each) or 0 for each in scores.values()]
    drawn = bars.barh(names, estimates, color=[colours.get(name, "0.7") for name in names])
    bars.bar_label(drawn, fmt=" %.1f%%")
    bars.set(title="Atari-5 estimate", xticks=[], xlim=(0, 1.35 * max(estimates)))
    bars.invert_yaxis()
    figure.savefig(out)


def draw_race(out: Path) -> None:
    """Draws each trainer's score at HalfCheetah against the minutes since its command began."""
    figure = Figure(figsize=(7, 3.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, curve in json.loads(RACE.read_text())["curves"].items():
        minutes, steps, scores = zip(*curve, strict=True)
        axes.plot(minutes, scores, label=f"{name}: {steps[-1]:,} steps")
    axes.set(title=RACE_ENV, xlabel="minutes", ylabel="last 10 training games", xlim=(0, None))
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.12))
    axes.grid(alpha=0.3)
    figure.savefig(out)


def film_ending(agent: Path, out: Path) -> None:
    """Films the last steps of one whole game, and the scene that follows them."""
    policy = InferencePolicy.load(agent, None)
    ending = deque(maxlen=FILM_STEPS + ENDING_FRAMES // FRAME_SKIP)

    def keep(picture, games) -> bool:
        ending.append(picture)
        return True

    with closing(Camera(policy, vec_config_for(policy, 1, {}))) as camera:
        camera.film(1, keep, deterministic=False)
    with closing(Video(out, camera.fps)) as video:
        for picture in ending:
            video.show(picture)


def redraw(folder: Path) -> None:
    """Draws every figure into `folder`, under the name that it has in results/."""
    for name, command in commands().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if status := a2c([*map(str, command), str(folder / name)]):
            raise SystemExit(status)
    for name in ("atari-5", "control", "mario-game", "pong"):
        (folder / name).mkdir(exist_ok=True)
    film_ending(RESULTS / "mario-game" / "agent.pt", folder / "mario-game" / "ending.gif")
    draw_atari_5(folder / "atari-5" / "curves.png")
    draw_race(folder / "control" / "race.png")
    draw_pong(folder / "pong" / "curve.png")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    redraw(RESULTS)
