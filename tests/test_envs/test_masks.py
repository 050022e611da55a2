import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv

from a2c.envs.actions import ActionMapper
from a2c.envs.errors import EnvSetupError
from a2c.envs.masks import MaskFlattener, MaskPart, ObservationMask
from a2c.envs.observations import ObsPreprocessor
from tests.action_envs import Crane

REAL = Box(-1, 1, (2,))
PAIR = Tuple([Discrete(2), REAL, Discrete(3)])
NAMED = Dict(a=Discrete(2), b=REAL, c=Discrete(3))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (PAIR, [0, 1, 1, 0, 1], "01101"),
        (PAIR, torch.tensor([0.0, 1, 1, 0, 1]), "01101"),
        (PAIR, ([0, 1], None, [1, 0, 1]), "01101"),
        (PAIR, [[0, 1], [1, 0, 1]], "01101"),
        (PAIR, (None, None, np.int8([1, 0, 1])), "11101"),
        (Tuple([Discrete(2), REAL]), [False, True], "01"),
        (NAMED, {"c": [1, 0, 1], "a": [0, 1], "b": None}, "01101"),
        (NAMED, {"c": [1, 0, 1]}, "11101"),
        (NAMED, np.array([0, 1, 1, 0, 1], bool), "01101"),
        (MultiDiscrete([[2, 1], [1, 2]]), (([0, 1], [1]), ([1], [1, 0])), "011110"),
        (MultiBinary(3), [1, 0, 0, 1, 1, 1], "100111"),
        (MultiBinary(3), np.int8([0, 1, 2]), "100111"),
    ],
)
def test_every_form_of_a_mask_becomes_flat(space, mask, expected):
    assert MaskFlattener(space).one(mask).tolist() == [bit == "1" for bit in expected]


def test_a_nested_mask_allows_what_gymnasium_samples_with_it():
    env = Crane("info")
    mask, space = env.reset(seed=3)[1]["action_mask"], env.action_space
    space.seed(0)
    nvec, seen = ActionMapper(space).format.nvec, np.zeros(12, bool)
    for action in (space.sample(mask) for _ in range(100)):
        choices = [*(action["arm"][1] - [1, -1]), action["hook"] - 5, *action["lamps"]]
        seen[np.cumsum([0, *nvec[:-1]]) + choices] = True
    assert MaskFlattener(space).one(mask).tolist() == seen.tolist()


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (PAIR, [1, 1, 1], "the action mask has 3 entries. It needs 5"),
        (PAIR, ([1, 1, 1], None, [1, 1]), r"action\[0\] has 3 entries. It needs 2"),
        (NAMED, {"d": [1, 1]}, "a part 'd', which the action lacks"),
        (NAMED, {"a": "no"}, r"action\['a'\] must hold 0s and 1s"),
        (MultiBinary(2), [True, False], "2 leaves it free"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(space, mask, message):
    with pytest.raises(EnvSetupError, match=message):
        MaskFlattener(space).one(mask)


def test_every_form_of_a_batch_of_masks_becomes_rows():
    flattener = MaskFlattener(Tuple([Discrete(2), Discrete(2)]))
    rows = np.array([[0, 1, 1, 1], [1, 0, 0, 1]])
    by_env, by_part = [(row[:2], row[2:]) for row in rows], (rows[:, :2], rows[:, 2:])
    for masks in (rows, list(rows), by_env, by_part):
        assert np.array_equal(flattener.batch(masks, 2), rows)
    with pytest.raises(EnvSetupError, match="for each of the 3 observations"):
        flattener.batch(rows, 3)
    with pytest.raises(EnvSetupError, match="for each of the 2 observations"):
        flattener.batch(tuple(by_env), 2)  # A tuple holds the parts of a Tuple action.
    assert np.array_equal(MaskFlattener(Discrete(4)).batch(tuple(rows), 2), rows)


def test_the_info_of_a_vector_environment_is_such_a_batch():
    envs = SyncVectorEnv([lambda: Crane("info")] * 2)
    flattener, (_, info) = MaskFlattener(envs.single_action_space), envs.reset(seed=0)
    expected = [flattener.one(env.mask) for env in envs.envs]
    assert np.array_equal(flattener.batch(info["action_mask"], 2), expected)


def read(observation_space, action_space, observation):
    observations = ObsPreprocessor(observation_space)
    reader = ObservationMask(observations, action_space, MaskPart())
    array = observations.preprocess(observation)
    mask = reader.read(array)
    assert np.array_equal(reader.read(torch.tensor(array[None]), torch.tensor)[0], mask)
    return mask


@pytest.mark.parametrize("others", [{}, {"a": Discrete(3), "z": Box(0, 255, (4, 4), np.uint8)}])
@pytest.mark.parametrize(
    "space",
    [
        *(Box(0, 1, (120,), dtype) for dtype in (bool, np.int8, np.uint8, np.int64, np.float64)),
        Box(0, 255, (120,), np.uint8),
        Box(0, 1, (10, 12)),
        Box(0, 1, (4, 5, 6)),  # The network takes it for an image, with its channels first.
        Box(0, 255, (6, 5, 4), np.uint8),
        MultiBinary(120),
        MultiDiscrete([2] * 120),
    ],
    ids=lambda space: f"{type(space).__name__} {space.shape} {space.dtype}",
)
def test_a_part_of_any_type_is_read_as_the_mask(space, others):
    mask = np.random.default_rng(0).integers(2, size=space.shape).astype(space.dtype)
    whole = Dict(others | {"action_mask": space})
    allowed = read(whole, Discrete(120), whole.sample() | {"action_mask": mask})
    assert np.array_equal(allowed, mask.ravel())


def test_masks_deep_in_the_observation_go_with_the_actions_of_their_names():
    player = Dict(action_mask=MultiBinary(2))
    seen = Dict([("b", player), ("a", player), ("c", Discrete(2))])
    observation = {"a": {"action_mask": [1, 0]}, "b": {"action_mask": [0, 1]}, "c": 0}
    assert read(seen, Dict(a=Discrete(2), b=Discrete(2)), observation).tolist() == [1, 0, 0, 1]
    assert read(Tuple([REAL, player]), Discrete(2), ([0, 0], observation["b"])).tolist() == [0, 1]


@pytest.mark.parametrize("space", [Box(0, 2, (3,), np.int8), MultiDiscrete([3] * 3)])
def test_a_part_fixes_bits_only_if_it_can_also_leave_them_free(space):
    observation = {"action_mask": np.int8([0, 1, 2])}
    assert read(Dict(action_mask=space), MultiBinary(3), observation).tolist() == [1, 0, 0, 1, 1, 1]
    with pytest.raises(EnvSetupError, match="2 leaves it free"):
        read(Dict(action_mask=MultiBinary(3)), MultiBinary(3), observation)


def test_a_part_may_hold_a_two_only_if_it_fixes_bits():
    observations = ObsPreprocessor(Dict(action_mask=Dict(a=Box(0, 2, (2,), np.int8))))
    observation = {"action_mask": {"a": np.int8([2, 1])}}
    ObservationMask(observations, Dict(a=MultiBinary(2)), MaskPart()).check(observation)
    with pytest.raises(EnvSetupError, match="the action mask holds 2"):
        ObservationMask(observations, NAMED, MaskPart()).check(observation)


def test_a_list_of_batched_parts_is_refused():
    flattener = MaskFlattener(Tuple([Discrete(2), Discrete(2)]))
    with pytest.raises(EnvSetupError, match="for each of the 3 observations"):
        flattener.batch([np.ones((3, 2)), np.ones((3, 2))], 3)
