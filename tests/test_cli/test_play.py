import signal
import tracemalloc
from contextlib import closing

import numpy as np
import psutil
import pytest
from imageio_ffmpeg import read_frames

import a2c
from a2c.outputs.video import Video, to_rgb
from tests.platforms import NEEDS_PRLIMIT, not_on_windows
from tests.running import COMMAND, TOY, background, call, eventually, signal_group, train


@pytest.fixture(scope="module")
def breakout(tmp_path_factory):
    small = {"num_frames": 5, "num_processes": 1, "hidden_size": 8, "frame_size": 36}
    return train(tmp_path_factory.mktemp("run"), env_name="BreakoutNoFrameskip-v4", **small)


def read_video(path):
    reader = read_frames(str(path))
    facts = next(reader)
    width, height = facts["size"]
    return facts, np.array([np.frombuffer(b, np.uint8).reshape(height, width, 3) for b in reader])


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("-a b$c.mp4", (320, 420)),
        pytest.param(
            "a:b.mp4", (320, 420), marks=not_on_windows("Windows allows no colon in a name")
        ),
        ("é%d.gif", (160, 210)),
    ],
)
def test_a_video_is_in_colour_at_the_games_speed(breakout, tmp_path, capsys, name, size):
    assert call("play", breakout, video=tmp_path / name, max_episode_length=45) == 0
    assert "45 steps, cut off at the cap" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == [name]
    facts, pictures = read_video((tmp_path / name).rename(tmp_path / f"plain{name[-4:]}"))
    assert facts["size"] == size and facts["duration"] == pytest.approx(45 * 4 / 60, abs=0.1)
    assert np.ptp(pictures[0], axis=-1).max() > 100
    assert (pictures[0] != pictures[-1]).any()


def test_a_longer_video_needs_no_more_memory(breakout, tmp_path):
    peaks = []
    for episodes in (1, 1, 4):
        tracemalloc.start()
        call("play", breakout, video=tmp_path / "a.mp4", episodes=episodes, max_episode_length=60)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2e6  # The further pictures are 18 MB.


@pytest.mark.slow
@pytest.mark.windows
def test_ctrl_c_leaves_a_whole_video(breakout, tmp_path):
    with background([*COMMAND, "play", breakout], video=tmp_path / "a.mp4", episodes=1000) as run:
        eventually(lambda: any(tmp_path.iterdir()))
        assert not (tmp_path / "a.mp4").exists()
        signal_group(run.pid, signal.SIGINT)
        run.communicate(timeout=60)
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]
    assert len(read_video(tmp_path / "a.mp4")[1]) > 0


@NEEDS_PRLIMIT
def test_a_video_that_runs_out_of_room_leaves_no_file(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)
    children = set(psutil.Process().children())
    video = Video(tmp_path / "a.mp4", 10)
    video.show(noise)
    (ffmpeg,) = set(psutil.Process().children()) - children
    ffmpeg.rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
    with pytest.raises(a2c.RunError, match="cannot write"):
        video.close()
    assert not list(tmp_path.iterdir())


def test_a_window_shows_any_environment_that_renders(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run = train(tmp_path, env_name="CartPole-v1", num_frames=80)
    assert call("play", run, max_episode_length=5) == 0
    assert "score 5, 5 steps" in capsys.readouterr().out


def test_an_environment_without_pictures_is_explained(tmp_path, capsys):
    run = train(tmp_path, env_name=TOY + "Counter-v0", num_frames=80)
    assert call("play", run, video=tmp_path / "a.mp4") == 2
    assert "gives no pictures" in capsys.readouterr().err


def test_a_missing_extra_is_named(breakout, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("a2c.runs.output_files.find_spec", lambda name: None)
    assert call("play", breakout, video=tmp_path / "a.mp4") == 2
    assert 'pip install ".[video]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("channels", "dtype", "white"),
    [((3,), float, 1), ((3,), float, 255), ((), np.uint8, 255), ((1,), bool, 1), ((4,), int, 255)],
)
def test_a_tiny_float_or_grey_picture_can_be_watched(tmp_path, channels, dtype, white):
    picture = np.zeros((10, 10, *channels), dtype)
    picture[:, 5:] = white
    with pytest.raises(ValueError, match="no picture"):
        to_rgb(None)
    with closing(Video(tmp_path / "a.gif", 10)) as video:
        video.show(to_rgb(picture))
    facts, (seen, *_) = read_video(tmp_path / "a.gif")
    assert facts["size"] == (200, 200)
    assert seen[:, :100].max() == 0 and seen[:, 100:].min() == 255


def test_python_plays_the_same_games_as_the_command(tmp_path, capsys):
    run = train(tmp_path / "run", env_name=TOY + "Thermostat-v0", num_frames=80)
    capsys.readouterr()
    assert call("play", run, video=tmp_path / "a.gif", episodes=3, seed=4) == 0
    printed = capsys.readouterr().out
    scores = a2c.play(a2c.load(run), tmp_path / "b.gif", 3, seed=4)
    assert capsys.readouterr().out == printed == "".join(f"score {s:g}, 8 steps\n" for s in scores)
    assert (tmp_path / "a.gif").read_bytes() == (tmp_path / "b.gif").read_bytes()
    assert a2c.play(run, video=tmp_path / "c.gif", episodes=3, seed=4) == scores
    with pytest.raises(a2c.UsageError, match="video must be"):
        a2c.play(run, video=True)
