"""The robust normalisers scale measurements in any units, and nothing else."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import a2c
from a2c.envs.observations import ObsFormat
from a2c.networks.normalizers import CLIP, ObsNormalizer, RewardNormalizer
from tests.own_parts import Spy
from tests.parts import alone
from tests.running import same_weights, saved, train
from tests.toy_envs import Strict


def robust(obs_format):
    return ObsNormalizer(obs_format, is_robust=True)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_measurements_are_standardised_in_any_units_and_flags_are_not():
    z = noise(400)
    rows = torch.stack([1e-9 * z, 5e6 + 100 * z, 0.5 + 0.01 * z, z > 2, 0 * z, 0 * z + 0.1], 1)
    normalizer, loaded = (robust(ObsFormat((6,))) for _ in range(2))
    for batch in rows.split(100):
        normalizer.update(batch, alone(1))
    loaded.load_state_dict(normalizer.state_dict())
    for result in (normalizer(rows), loaded(rows)):
        expected = ((z - z.mean()) / z.std())[:, None].expand(-1, 3)
        torch.testing.assert_close(result[:, :3], expected, atol=0.02, rtol=0)
        assert result[:, 3:5].equal(rows[:, 3:5]) and result[:, 5].abs().max() < 0.5


def test_what_looked_like_a_flag_is_clipped_until_it_is_known_as_a_measurement():
    normalizer, later = robust(ObsFormat((1,))), torch.full((4, 1), 5000.0)
    normalizer.update(torch.tensor([[0.0], [0], [1], [1]]), alone(1))
    assert normalizer(later)[0] == CLIP
    normalizer.update(later, alone(1))
    assert normalizer(later)[0].item() == pytest.approx(1)


@pytest.mark.parametrize("constant", [0, 1, 9.8, -3e6, 1e-9])
def test_an_element_that_never_varied_gives_what_it_gave_until_it_has(constant):
    normalizer, rows = robust(ObsFormat((1,))), torch.full((80, 1), float(constant))
    for _ in range(20):
        normalizer.update(rows, alone(1))
    others = torch.tensor([[constant * 1.00001], [constant + 5.0], [-1e9]])
    assert (normalizer(others) == normalizer(rows)[0]).all()
    normalizer.update(others[:2], alone(1))
    assert normalizer(others)[1] > normalizer(rows)[0]


@pytest.mark.parametrize("share", [0.002, 0.05, 0.7])
@pytest.mark.parametrize("markers", [[-9999], [3e38], [-999, 999]])
def test_readings_are_standardised_as_if_markers_for_missing_ones_were_not_there(markers, share):
    random = np.random.default_rng(0)
    readings, is_missing = random.normal(20, 3, 8000), random.random(8000) < share
    rows = torch.tensor(np.where(is_missing, random.choice(markers, 8000), readings))[:, None]
    normalizer = robust(ObsFormat((1,)))
    for batch in rows.float().split(80):
        normalizer.update(batch, alone(1))
    found, real = normalizer(rows.float())[:, 0].numpy(), readings[~is_missing]
    np.testing.assert_allclose(found[~is_missing], (real - real.mean()) / real.std(), atol=0.1)
    assert (np.abs(found[is_missing]) == CLIP).all()


def test_a_rare_large_value_among_zeros_is_not_taken_for_a_marker():
    rows = torch.zeros(800, 1)
    rows[::100], rows[50::100] = 40, 60
    normalizer = robust(ObsFormat((1,)))
    for batch in rows.split(80):
        normalizer.update(batch, alone(1))
    torch.testing.assert_close(normalizer(rows), (rows - rows.mean()) / rows.std(correction=0))


def test_a_still_pixel_inside_a_dict_is_not_magnified():
    rows = noise(400, 5) * torch.tensor([1, 1, 1, 1e-3, 1e-3])
    normalizer = robust(ObsFormat((5,), inner_images=((2, 2, 1),)))
    normalizer.update(rows, alone(1))
    *_, pixel, other = normalizer(rows).std(0)
    assert pixel < 0.01 and other > 0.99


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-10), (0, 1e6), (1000, 1)])
def test_rewards_keep_their_order_and_get_a_useful_size(offset, unit):
    rewards = offset + unit * torch.linspace(-1, 1, 8)[None]
    normalizer = RewardNormalizer(alone(8), 0.99, is_robust=True)
    scaled = normalizer(rewards, torch.ones(1, 8, dtype=torch.bool))[0]
    assert (scaled.diff() > 0).all() and 1 < scaled.abs().max() < CLIP


def test_an_own_encoder_gets_integers_and_pixels_as_they_are(tmp_path):
    space = Dict(
        image=Box(0, 255, (4, 4, 1), np.uint8),
        item=Box(100, 200, (1,), np.int64),
        kind=Discrete(2),
        price=Box(1000, 2000, (1,)),
    )
    config = a2c.Config(num_frames=160, log_dir=tmp_path)
    a2c.train(config, partial(Strict, space, Discrete(2)), network=Spy)
    agent = a2c.load(tmp_path)
    image = np.full((4, 4, 1), 51, np.uint8)
    agent.predict({"image": image, "item": np.array([150]), "kind": 1, "price": np.float32([1500])})
    seen = agent.policy.encoder.module.seen
    assert seen["item"].item() == 150 and seen["kind"].tolist() == [[0, 1]]
    assert seen["image"].unique().item() == pytest.approx(0.2) and abs(seen["price"].item()) < 0.5


PICTURES = partial(Strict, Box(0, 255, (8, 8, 1), np.uint8), Discrete(2))
GREY = np.full((8, 8, 1), 51, np.uint8)


def train_on_pictures(folder, **settings):
    config = a2c.Config(num_frames=160, log_dir=folder, eval_episodes=0, **settings)
    a2c.train(config, PICTURES, network=Spy)
    return folder


def pixels_seen(agent):
    agent.predict(GREY)
    return agent.policy.encoder.module.seen[0, -1]


def test_an_own_encoder_gets_an_image_that_is_the_whole_observation_as_it_is(tmp_path):
    normalized = train_on_pictures(tmp_path / "on", normalize_obs=True)
    assert same_weights(normalized, train_on_pictures(tmp_path / "off", normalize_obs=False))
    agent = a2c.load(normalized)
    assert agent.config.normalize_obs and agent.policy.input_format.dtype == "uint8"
    assert pixels_seen(agent).unique().item() == pytest.approx(0.2)


def test_the_classic_normalizer_standardises_an_own_encoders_image(tmp_path):
    run = train_on_pictures(tmp_path, normalize_obs=True, normalizer="classic")
    assert (pixels_seen(a2c.load(run)) < -0.5).all()


def test_an_own_encoder_that_learnt_from_a_standardised_image_still_gets_it(tmp_path):
    run = train_on_pictures(tmp_path, normalize_obs=True)
    normalizer = robust(ObsFormat(GREY.shape))
    normalizer.update((100 + 20 * noise(50, *GREY.shape)).byte(), alone(1))
    checkpoint = saved(run)
    checkpoint["model"] |= normalizer.state_dict(prefix="normaliser.")
    torch.save(checkpoint, file := run / "checkpoints" / "latest.pt")
    assert pixels_seen(a2c.load(file)).equal(normalizer(torch.from_numpy(GREY))[..., 0])
    a2c.train(a2c.Config(resume=run, num_frames=240), PICTURES, network=Spy)
    assert saved(run)["model"]["normaliser.count"] == 50 + 80


class Table(nn.Module):
    """Fails on any number outside 30 to 39."""

    def __init__(self, space):
        super().__init__()
        self.rows = nn.Embedding(10, 4)

    def forward(self, x):
        return self.rows(x[:, 0].long() - 30)


class Numbered(Strict):
    def observe(self):
        return super().observe().round()


@pytest.mark.parametrize("settings", [{}, {"replay_ratio": 1}], ids=str)
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_an_encoder_can_look_its_input_up(tmp_path, dtype, settings):
    env = partial(Numbered, Box(30, 39, (1,), dtype), Discrete(2))
    agent = a2c.train(a2c.Config(num_frames=240, log_dir=tmp_path, **settings), env, network=Table)
    assert agent.config.normalize_obs and agent.obs_to_tensor(np.array([37], dtype)).item() == 37


class Backbones(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.frozen, self.tuned = (nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()) for _ in range(2))
        self.frozen.requires_grad_(False).eval()
        self.tuned.eval()

    def forward(self, x):
        assert not self.frozen[1].training and self.tuned[1].training == self.training
        return self.frozen(x) + self.tuned(x)


def test_a_part_that_is_frozen_and_in_eval_mode_stays_so(tmp_path):
    run = train(tmp_path, env_name="CartPole-v1", num_frames=160, network=Backbones)
    weights, name = saved(run)["model"], "encoder.module.{}.0.num_batches_tracked"
    assert weights[name.format("frozen")] == 0 and weights[name.format("tuned")] == 2
