"""Every command reads an environment as the agent's was read, or refuses it."""

from functools import partial

import cv2
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import a2c
from a2c.envs.env_spaces import EnvSpaces, match_spaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.observations import ObsPreprocessor
from tests.ordinary_envs import ORDINARY, Belt, Quiz, Scales
from tests.running import call, same_weights, train

ONE, TWO = Box(0, 1, (1,)), Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (ONE, Box(0, 4, (1,))),
        (Box(0, 1, (2, 3)), Box(0, 1, (3, 2))),
        (Dict(a=ONE, b=ONE), Dict(a=ONE, c=ONE)),
        (Dict(a=ONE, b=TWO), Dict(a=TWO, b=ONE)),
        (Tuple([ONE, ONE]), TWO),
        (Discrete(3), Discrete(3, start=1)),
        (MultiDiscrete([2, 3]), MultiDiscrete([3, 2])),
    ],
)
def test_other_keys_shapes_or_bounds_are_refused(then, now):
    with pytest.raises(EnvSetupError, match="its observation"):
        match_spaces(EnvSpaces(now, ONE, None), EnvSpaces(then, ONE, None))
    with pytest.raises(EnvSetupError, match="its action"):
        match_spaces(EnvSpaces(ONE, now, None), EnvSpaces(ONE, then, None))


def test_every_command_refuses_other_bounds_of_the_actions(tmp_path, capsys):
    run = train(tmp_path / "run", env_name=ORDINARY + "Dial-v0", num_frames=80)
    wider, new = {"env_kwargs": {"high": [4]}}, {"log_dir": tmp_path / "new"}
    statuses = [
        call("eval", run, **wider),
        call("export", run, out=tmp_path / "out", **wider),
        call(init_from=run, env_name=ORDINARY + "Dial-v0", **wider, **new),
        call(env_name=ORDINARY + "Dial-v0", eval_env_kwargs={"high": [4]}, **new),
    ]
    assert statuses == [2] * 4 and capsys.readouterr().err.count("its action is Box") == 4


def test_every_command_matches_parts_by_key(tmp_path):
    def trained(name, env, **settings):
        a2c.train(a2c.Config(log_dir=tmp_path / name, **settings), env)
        return tmp_path / name

    run, swapped = trained("run", Scales, num_frames=8000), partial(Scales, ["left", "right"])
    scores = a2c.evaluate(run, env=Scales)["scores"]
    assert np.mean(scores) > 7 and a2c.evaluate(run, env=swapped)["scores"] == scores
    for start in ("resume", "init_from"):
        settings = {start: run, "num_frames": 8400}
        assert same_weights(
            trained(start, Scales, **settings), trained(f"{start}-swapped", swapped, **settings)
        )


@pytest.mark.parametrize("shape", [(5, 300, 1), (300, 5, 1), (130, 40, 3), (210, 160, 3)])
def test_resizing_loses_no_row_or_column(shape):
    convert = ObsPreprocessor(Box(0, 255, shape, np.uint8)).parts[0].convert
    assert convert.format.shape[:2] == (84, 84)
    for axis in (0, 1):
        for index in range(shape[axis]):
            image = np.zeros(shape, np.uint8)
            image.swapaxes(0, axis)[index] = 255
            assert convert(image).any(), (axis, index)


def test_an_image_that_only_shrinks_is_averaged_by_area():
    image = np.random.default_rng(0).integers(0, 256, (210, 160, 3), np.uint8)
    resized = ObsPreprocessor(Box(0, 255, image.shape, np.uint8)).parts[0].convert(image)
    assert np.array_equal(resized, cv2.resize(image, (84, 84), interpolation=cv2.INTER_AREA))


@pytest.mark.parametrize("shape", [(4, 200, 1), (90, 90, 1), (45, 140, 2)])
def test_every_value_of_an_array_of_floats_reaches_the_network(shape, tmp_path):
    task = {"env_name": ORDINARY + "Chart-v0", "env_kwargs": {"shape": shape}, "num_processes": 2}
    agent = a2c.load(train(tmp_path, **task, num_frames=10))
    stacks = agent.obs_to_tensor(a2c.make_env(agent).reset(seed=0)[0]).requires_grad_()
    agent.policy(stacks).values.sum().backward()
    reached = stacks.grad[0].abs().sum(-1)
    assert reached.shape == shape[:2] and reached.sum(0).all() and reached.sum(1).all()


@pytest.mark.parametrize("mask", [[0, -1e9], [0, -np.inf], [0.3, 0.7], [2, 1], [np.nan, 1]])
@pytest.mark.parametrize("first_step", [0, 7])
def test_a_mask_of_another_form_is_refused_whenever_it_comes(mask, first_step, tmp_path):
    class Masked(Quiz):
        def report(self):
            return {"action_mask": np.float32(mask if self.t >= first_step else [1, 1])}

    with pytest.raises((a2c.UsageError, a2c.RunError), match="It must be 1 where"):
        a2c.train(a2c.Config(log_dir=tmp_path, num_frames=800), Masked)


def test_predict_needs_no_state_in_make_env_and_asks_for_it_with_raw_frames(tmp_path, capsys):
    agent = a2c.load(train(tmp_path, env_name=ORDINARY + "Belt-v0", num_frames=80))
    stacked, raw = a2c.make_env(agent), Belt()
    stack, frame, state = stacked.reset(seed=1)[0], raw.reset(seed=1)[0], None
    for _ in range(6):
        assert agent.value(stack) == pytest.approx(agent.value(frame, state))
        agent.predict(stack)
        action, state = agent.predict(frame, state)
        stack, frame = stacked.step(action)[0], raw.step(action)[0]
    assert "Pass the state on" not in capsys.readouterr().err
    for _ in range(5):
        agent.predict(frame)
    assert capsys.readouterr().err.count("Pass the state on") == 1
