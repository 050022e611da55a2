"""Tensors are converted as single arrays are, so `predict` and ONNX see what training saw."""

import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space, iterate

from a2c.envs.actions import ActionMapper
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.nesting import to_tensors
from a2c.envs.observations import ObsPreprocessor
from a2c.simulators import Constants, TensorConversions, TensorObservations
from tests.test_startup.test_own_environments import SPACES

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.mark.parametrize("frame_size", [None, 44])
@pytest.mark.parametrize("space", [observations for observations, _ in SPACES])
def test_observations(space, frame_size):
    preprocessor, batched = ObsPreprocessor(space, frame_size), batch_space(space, 3)
    batched.seed(0)
    batch = batched.sample()
    expected = np.stack([preprocessor.preprocess(each) for each in iterate(batched, batch)])
    convert = TensorObservations(preprocessor, Constants(CPU))
    found = convert(to_tensors(batch, CPU), torch.tensor([2, 0])).numpy()
    grey_level = 1 if found.dtype == np.uint8 else 1.01 / 255
    is_resized = frame_size or max(space.shape or (0,)) > 128
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(
        found.astype(float), expected[[2, 0]], atol=grey_level if is_resized else 1e-7
    )
    # The meta device holds no numbers, so this fails on any read, and on any tensor of the host.
    elsewhere = TensorObservations(preprocessor, Constants(META))(to_tensors(batch, META))
    assert elsewhere.is_meta and elsewhere.shape == expected.shape


@pytest.mark.parametrize("space", [actions for _, actions in SPACES])
def test_actions(space):
    mapper, random = ActionMapper(space, "auto"), np.random.default_rng(0)
    nvec, shape = mapper.format.nvec, (9, mapper.format.width)
    rows = random.integers(nvec, size=shape) if nvec else random.standard_normal(shape, np.float32)

    def played_on(device):
        convert = TensorConversions(EnvSpaces(space, space, simulator_device=device), "auto")
        return convert.actions(convert.as_array(rows))

    found = played_on("cpu").numpy()
    assert found.dtype == space.dtype and batch_space(space, 9).contains(found)
    np.testing.assert_allclose(found, mapper.to_env_batch(rows), rtol=1e-5, atol=1e-6)
    assert played_on("meta").is_meta
