import cv2
import numpy as np
import pytest

from a2c.envs.frames import WarpFrame
from a2c.envs.observations import resize


@pytest.mark.parametrize("shape", [(210, 160), (250, 160), (214, 160)])
@pytest.mark.parametrize("side", [8, 42, 43, 84, 160])
def test_shrinking_equals_opencvs_area_filter_but_for_ties(shape, side):
    screen = np.random.default_rng(side).integers(256, size=shape, dtype=np.uint8)
    exact = cv2.resize(screen.astype(float), (side, side), interpolation=cv2.INTER_AREA)
    assert np.abs(WarpFrame(side, colour=False)(screen)[..., 0] - exact).max() <= 0.501


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("shape", [(210, 160), (168, 168), (252, 252), (40, 50)])
def test_resizing_treats_every_channel_alike(shape, channels, dtype):
    image = np.random.default_rng(0).uniform(0, 256, (*shape, channels)).astype(dtype)
    planes = [cv2.resize(p, (84, 84), interpolation=cv2.INTER_AREA) for p in cv2.split(image)]
    np.testing.assert_array_equal(resize(image, (84, 84)), np.dstack(planes))
