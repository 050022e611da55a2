import json
import tracemalloc
from enum import Enum, StrEnum
from functools import reduce

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space, iterate

from a2c.envs import space_json
from a2c.envs.actions import ActionMapper
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.observations import ObsPreprocessor


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


OBSERVATIONS = [
    (Box(-1, 1, (3,), np.float64), (3,)),
    (Box(-1, 1, ()), (1,)),
    (Box(-np.inf, np.inf, (3, 2)), (6,)),
    (pixels(128), (128,)),
    (pixels(40, 50), (40, 50, 1)),
    (pixels(40, 50, 3), (40, 50, 3)),
    (pixels(3, 40, 50), (40, 50, 3)),
    (pixels(12, 200, 300), (84, 84, 12)),
    (pixels(4, 40, 50, 3), (40, 50, 12)),
    (Box(0, 1, (12, 8, 8)), (8, 8, 12)),
    (Box(0, 1, (10, 10, 6), np.bool_), (10, 10, 6)),
    (Discrete(5, start=-2), (5,)),
    (MultiDiscrete([2, 3], start=[1, 1]), (5,)),
    (MultiBinary([2, 2]), (4,)),
    (Dict(b=Tuple([Discrete(3), Box(0, 1, (2,))]), a=pixels(8, 8, 1)), (69,)),
]
ACTIONS = [
    Discrete(3, start=5),
    MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-1, 0]]),
    MultiBinary([2, 3]),
    Box(np.float32([0.1, -np.inf, 2, -np.inf]), np.float32([0.3, 5, np.inf, np.inf])),
    Box(-3, 7, (2, 2), np.int32),
    Box(-1, 1, (), np.float64),
    Tuple([Discrete(2), Tuple([MultiBinary([3, 1])])]),
    Dict(a=Box(0, 1, (2, 2)), b=Tuple([Discrete(3, start=10**9), Dict(c=Box(-3, 7, (), int))])),
]


@pytest.mark.parametrize(("space", "shape"), OBSERVATIONS, ids=str)
def test_an_observation_becomes_one_array(space, shape):
    observations = ObsPreprocessor(space)
    array = observations.preprocess(space.sample())
    assert array.shape == observations.format.shape == shape
    assert array.dtype == observations.format.dtype


@pytest.mark.parametrize("space", [space for space, _ in OBSERVATIONS], ids=str)
def test_a_batch_is_converted_as_its_members_are(space):
    observations, batched = ObsPreprocessor(space), batch_space(space, 7)
    batched.seed(0)
    batch = batched.sample()
    expected = np.stack([observations.preprocess(each) for each in iterate(batched, batch)])
    found, is_batch = observations.preprocess_batch(batch)
    assert is_batch and found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_both_channel_orders_give_the_same_image():
    image = pixels(20, 30, 3).sample()
    assert np.array_equal(ObsPreprocessor(pixels(20, 30, 3)).preprocess(image), image)
    assert np.array_equal(
        ObsPreprocessor(pixels(3, 20, 30)).preprocess(image.transpose(2, 0, 1)), image
    )


@pytest.mark.parametrize("space", ACTIONS, ids=str)
def test_every_row_becomes_a_member_of_the_space(space):
    actions, random = ActionMapper(space), np.random.default_rng(0)
    form, rows = actions.format, []
    for _ in range(200):
        choices, reals = map(random.integers, form.nvec), random.normal(0, 3, form.reals)
        rows.append(np.array([*choices, *reals], form.dtype))
        assert actions.to_env(rows[-1].tolist()) in space
    batch = iterate(batch_space(space, 200), actions.to_env_batch(np.array(rows)))
    for row, member in zip(rows, batch, strict=True):
        np.testing.assert_equal(member, actions.to_env(row.tolist()))


def test_bounded_actions_span_their_range():
    to_env = ActionMapper(Box(10, 20, (3,))).to_env
    assert to_env([-1, 0, 1]).tolist() == [10, 15, 20]


@pytest.mark.parametrize("space", [space for space, _ in OBSERVATIONS] + ACTIONS, ids=str)
def test_a_space_survives_as_plain_data(space):
    assert space_json.from_plain(json.loads(json.dumps(space_json.to_plain(space)))) == space


def test_a_saved_choice_keeps_its_type():
    space = Discrete(3, dtype=np.int32)
    assert space_json.from_plain(space_json.to_plain(space)).dtype == np.int32


def test_other_spaces_are_refused_by_name():
    with pytest.raises(EnvSetupError, match="Text observations"):
        ObsPreprocessor(Dict(mission=spaces.Text(5)))
    with pytest.raises(EnvSetupError, match="Sequence actions"):
        ActionMapper(spaces.Sequence(Discrete(2)))


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (spaces.Text(5), "a Text space"),
        (spaces.Graph(Discrete(2), None), "a Graph space"),
        (spaces.Sequence(Discrete(2)), "a Sequence space"),
        (spaces.OneOf([Discrete(2), Discrete(3)]), "a OneOf space"),
        *((empty, "empty") for empty in (Dict(), Tuple([]), Box(0, 1, (0,)))),
    ],
)
def test_a_part_of_an_action_that_cannot_be_served_is_named(part, problem):
    with pytest.raises(EnvSetupError, match=rf"action\['b'\]\[1\] is {problem}"):
        ActionMapper(Dict(a=Discrete(2), b=Tuple([Discrete(2), part])))


def test_a_key_that_a_loaded_agent_could_not_give_is_refused():
    with pytest.raises(EnvSetupError, match="cannot be saved"):
        EnvSpaces(Discrete(2), Dict({Enum("Key", ["a"]).a: Discrete(2)}))


def test_an_empty_part_is_left_out_and_still_saved():
    space = Dict(a=Box(0, 1, (2,)), b=Box(0, 255, (0, 4, 4), np.uint8))
    assert ObsPreprocessor(space).preprocess(space.sample()).shape == (2,)
    assert space_json.from_plain(space_json.to_plain(space)) == space


def test_numpy_and_enum_keys_are_saved_as_plain_ones():
    keys = [np.str_("a"), StrEnum("Key", ["b"]).b, np.int64(3)]
    plain = space_json.to_plain(Dict([(key, Discrete(2)) for key in keys]))
    assert [(type(key), key) for key, _ in plain["dict"]] == [(str, "a"), (str, "b"), (int, 3)]


def nested(innermost, wrap):
    return reduce(lambda inner, _: wrap([inner] * 100), range(5), innermost)


BOX = {"dtype": "float32", "shape": [2], "low": 0, "high": 1}
HUGE = {
    "a box": BOX | {"shape": [10**5, 10**5]},
    "bits": {"dtype": "int8", "shape": [10**10]},
    "one-hot": {"dtype": "int64", "shape": [], "n": 10**12, "start": 0},
    "an overflowing sum": {"dtype": "int64", "shape": [4], "nvec": [2**62] * 4, "start": [0] * 4},
    "a wide type": BOX | {"dtype": "U100000000"},
    "repeated bounds": BOX | {"low": nested(0.0, list)},
    "repeated parts": nested(BOX, lambda parts: {"tuple": parts}),
    "many large parts": {"tuple": [BOX | {"shape": [10**7]}] * 100},
}


@pytest.mark.parametrize("role", ["observation_space", "action_space"])
@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_declared_space_is_refused_before_it_is_allocated(kind, role):
    plain = EnvSpaces(Box(0, 1, (2,)), Discrete(2)).to_plain() | {role: HUGE[kind]}
    tracemalloc.start()
    try:
        with pytest.raises(EnvSetupError):
            EnvSpaces.from_plain(plain)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_the_limit_on_actions_is_stated():
    assert ActionMapper(Discrete(2**20)).format.nvec == (2**20,)
    with pytest.raises(EnvSetupError, match="1,048,577 actions, and the limit is 1,048,576"):
        ActionMapper(MultiDiscrete([2**20, 1]))


@pytest.mark.parametrize(
    ("low", "high", "origin"),
    [(-100, 100, 0), (-1e6, 1e6, 0), (-np.inf, np.inf, 0), (0, 1e6, 0), (5, np.inf, 5)],
)
def test_loose_bounds_do_not_set_the_size_of_actions(low, high, origin):
    to_env = ActionMapper(Box(low, high, (3,)), "loose").to_env
    expected = [origin, origin + np.sinh(1), min(high, origin + np.sinh(20))]
    assert to_env([0, 1, 20]) == pytest.approx(expected)
    assert np.isfinite(to_env([-1e9, 0, 1e9])).all()


@pytest.mark.parametrize(
    ("low", "high"), [(-2, 2), (0, 400), (-500, 500), (-40, 125), (88e6, 108e6)]
)
def test_real_bounds_do_even_beside_loose_ones(low, high):
    space = Box(np.float32([low, low, -1e6]), np.float32([high, high, 1e6]))
    assert ActionMapper(space, "auto").to_env([-1, 1, 0]).tolist() == [
        low,
        high,
        0,
    ]
