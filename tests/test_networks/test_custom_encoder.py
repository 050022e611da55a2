"""Users' own encoders."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import nn

import a2c
from a2c.envs.wrapper_state import WrapperState
from a2c.evaluation.policy import InferencePolicy
from a2c.networks.encoders import ImageEncoder
from tests.own_parts import OWN, Noisy, Plain, Spy
from tests.parts import parts
from tests.policies import IMAGES, VECTORS
from tests.running import TOY, call, rows, saved, train
from tests.toy_envs import Strict

SHORT = {"env_name": "CartPole-v1", "num_frames": 160}


def spy_on(space, num_stack):
    """Returns the module's space, its input, and the observations in that input."""
    space.seed(0)
    observations, state = [space.sample() for _ in range(num_stack)], None
    settings = {"network": Spy, "num_stack": num_stack, "normalize_obs": False}
    with parts(env=lambda: Strict(space, Discrete(2)), **settings) as run:
        policy = InferencePolicy(run.config, run.spaces, run.model, WrapperState())
    for observation in observations:
        _, state = a2c.Agent(policy, Path()).predict(observation, state)
    return run.model.encoder.module.space, run.model.encoder.module.seen, observations


def test_an_image_arrives_stacked_with_its_channels_first_and_scaled():
    space, seen, (older, newer) = spy_on(Box(0, 255, (9, 10, 3), np.uint8), num_stack=2)
    assert space == Box(0, 255, (6, 9, 10), np.uint8)
    expected = np.concatenate([older, newer], -1).transpose(2, 0, 1)[None] / np.float32(255)
    assert seen.is_contiguous() and np.array_equal(seen, expected)


@pytest.mark.parametrize(
    "space",
    [
        Box(-2, 3, (4,)),
        Box(-1, 1, (5, 5)),
        Discrete(4),
        Dict(
            a=Box(-1, 1, (2,)), b=Box(0, 255, (3, 9, 9), np.uint8), c=Discrete(3), d=MultiBinary(2)
        ),
        Dict(only=Box(0, 255, (3, 9, 9), np.uint8)),
    ],
    ids=["vector", "matrix", "discrete", "dict", "dict of one image"],
)
def test_space_and_input_are_those_that_sb3_would_give(space):
    given, seen, (observation,) = spy_on(space, num_stack=1)
    batch = torch.utils._pytree.tree_map(lambda part: torch.tensor(part)[None], observation)
    assert given == space
    torch.testing.assert_close(seen, preprocess_obs(batch, space))


def test_stacked_parts_keep_their_structure_with_the_oldest_first():
    inner = Dict(image=Box(0, 255, (9, 9, 1), np.uint8), table=Box(-1, 1, (2, 3)))
    space, (place, seen), steps = spy_on(Tuple([Discrete(3), inner]), num_stack=2)
    assert [part.shape for part in (space[0], *space[1].values())] == [(6,), (2, 9, 9), (2, 2, 3)]
    assert place.view(2, 3).argmax(1).tolist() == [step[0] for step in steps]
    assert np.array_equal(seen["table"][0], [step[1]["table"] for step in steps])
    assert np.allclose(seen["image"][0] * 255, [step[1]["image"][..., 0] for step in steps])


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        (NatureCNN, {"env_name": TOY + "BrightSide-v0", "network_kwargs": {"features_dim": 16}}),
        (CombinedExtractor, {"env_name": TOY + "Nested-v0", "recurrent_policy": True}),
    ],
)
@pytest.mark.slow
def test_sb3s_extractors_train_score_and_export(network, settings, tmp_path):
    a2c.train(a2c.Config(log_dir=tmp_path, num_frames=160, **settings), network=network)
    assert (
        call("eval", tmp_path, episodes=1) == call("export", tmp_path, out=tmp_path / "a.onnx") == 0
    )
    metadata = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["config"])["network"].endswith(network.__name__)


@pytest.mark.slow
def test_sb3s_nature_cnn_learns_from_pixels(tmp_path):
    task = {"env_name": TOY + "BrightSide-v0", "num_frames": 20_000, "target_score": 9}
    run = train(tmp_path, **task, network=NatureCNN, network_kwargs={"features_dim": 32})
    assert rows(run)[-1]["mean_score"] >= 9


def test_it_acts_in_eval_mode_and_learns_in_train_mode():
    with parts(**VECTORS, network=Noisy) as run:
        modes, module = [], run.model.encoder.module
        module.register_forward_pre_hook(lambda module, inputs: modes.append(module.training))
        rollout, _ = run.collector.collect(0)
        assert not any(modes) and module.layers[2].num_batches_tracked == 0
        acted = run.algorithm.evaluate_actions(rollout)[0].values
        torch.testing.assert_close(rollout.values, acted)
        modes.clear()
        run.learn(rollout)
    # The second call only updates BatchNorm's statistics.
    assert (
        modes == [True, False] and not module.training and module.layers[2].num_batches_tracked == 1
    )


def test_batch_norm_is_measured_at_first_and_then_learns_as_it_acts():
    with parts(**SHORT, network=Noisy) as run:
        layer, means = run.model.encoder.module.layers[2], []
        layer.register_forward_pre_hook(
            lambda layer, _: modes.add((layer.training, torch.is_grad_enabled()))
        )
        modes = set()
        for number in range(8):
            run.update(number)
            means.append(layer.running_mean.clone())
    assert [a.equal(b) for a, b in pairwise(means)] == [False] * 4 + [True] * 3
    assert modes == {(False, False), (False, True), (True, False)}


def test_a_seed_covers_dropout_and_leaves_the_callers_generator(tmp_path):
    runs = []
    for name in "ab":
        torch.manual_seed(ord(name))
        before = torch.get_rng_state()
        runs.append(saved(train(tmp_path / name, **SHORT, network=Noisy))["model"])
        assert torch.get_rng_state().equal(before)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_tensor_kept_from_acting_can_be_used_in_learning(tmp_path):
    class Caching(Plain):
        def forward(self, x):
            self.ones = vars(self).get("ones", {})
            return super().forward(x) * self.ones.setdefault(len(x), torch.ones(len(x), 1))

    assert rows(train(tmp_path, **SHORT, network=Caching, num_steps=1))[-1]["frames"] == 160


def test_a_checkpoint_names_the_class(tmp_path):
    agent = a2c.train(a2c.Config(log_dir=tmp_path, **SHORT), network=Plain)
    assert saved(tmp_path)["config"]["network"] == OWN + "Plain"
    observations = np.random.default_rng(0).normal(size=(5, 4))
    assert np.array_equal(a2c.load(tmp_path).value(observations), agent.value(observations))


def test_a_class_that_cannot_be_imported_is_given_again(tmp_path, capsys):
    class InNotebook(Plain):
        pass

    a2c.train(a2c.Config(log_dir=tmp_path, max_time=1e-9, **SHORT), network=InNotebook)
    assert "network=InNotebook)" in capsys.readouterr().err
    with pytest.raises(a2c.UsageError, match=r"InNotebook was defined inside.* network=Class"):
        a2c.load(tmp_path)
    with pytest.raises(a2c.UsageError, match=r"weights do not fit the network .*:Noisy"):
        a2c.load(tmp_path, network=Noisy)
    assert a2c.load(tmp_path, network=InNotebook).predict(np.zeros(4))[0] in (0, 1)
    assert call("eval", tmp_path, network=OWN + "Plain", episodes=1) == 0
    a2c.train(a2c.Config(resume=tmp_path, max_time=None), network=Plain)
    assert rows(tmp_path)[-1]["frames"] == 160


def returning(function):
    class Odd(Plain):
        def forward(self, x):
            return function(self, super().forward(x))

    return {"network": Odd}


class NoSpace(nn.Module):
    def __init__(self):
        super().__init__()


class NeverCalled(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.lazy = nn.LazyLinear(2)


class Unsaveable(Plain):
    def get_extra_state(self):
        return {"table": np.zeros(2)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "nowhere:Net"}, "cannot import 'nowhere'"),
        ({"network": OWN + "Plian"}, "Did you mean Plain"),
        ({"network": "numpy:ndarray"}, "not a subclass of torch.nn.Module"),
        ({"network": NoSpace}, "NoSpace must take the observation space"),
        ({"network": Plain, "network_kwargs": {"depth": 2}}, "Plain takes width: .* 'depth'"),
        ({"network_kwargs": {"width": 2}}, "for a class of your own"),
        ({"network": NatureCNN}, "NatureCNN cannot be built for Box.*only with images"),
        (returning(lambda self, x: x[:, None]), r"flat tensor .* returned \[3, 1, 8\]"),
        (returning(lambda self, x: (x, x)), "returned a tuple"),
        (returning(lambda self, x: x @ x), r"Odd fails on a batch.*test_custom_encoder.py, line"),
        (returning(lambda self, x: x.view(3, 8)), "an update with .*Odd fails"),
        ({"network": Noisy, "optimizer": "kfac"}, r"K-FAC cannot train .*layers\.2\."),
        ({"network": NeverCalled}, "NeverCalled never calls a lazy layer"),
        ({"network": Unsaveable}, "table holds a ndarray, which cannot be saved"),
    ],
)
def test_a_bad_network_is_named_before_any_worker_starts(settings, message, tmp_path, monkeypatch):
    monkeypatch.delattr("a2c.startup.launch.open_envs")
    with pytest.raises(a2c.UsageError, match=message):
        train(tmp_path / "run", **SHORT, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("shape", [(18, 18, 1), (21, 47, 3), (42, 42, 4), (84, 84, 4)])
def test_the_small_impala_network_sees_the_last_pixels_of_any_image(shape):
    encoder = ImageEncoder("small-impala", shape, 8, 1.0)
    for block in encoder.stages[2::2]:  # So that only the first convolution and the pools are left.
        nn.init.zeros_(block.second.weight)
    images = torch.randn(32, *shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    encoder(images).sum().backward()
    even_part = images.grad[:, : shape[0] // 2 * 2, : shape[1] // 2 * 2]
    assert even_part.abs().sum((0, 3)).all()


def test_the_small_impala_network_has_the_manuals_layers():
    encoder = ImageEncoder("small-impala", (42, 42, 4), 8, 1 / 255)
    layers = (each for each in encoder.modules() if isinstance(each, nn.Conv2d))
    stacks = torch.randint(256, (2, 42, 42, 4), dtype=torch.uint8)

    def conv(x, **geometry):
        layer = next(layers)
        return nn.functional.conv2d(x, layer.weight, layer.bias, **geometry)

    x = conv(stacks.permute(0, 3, 1, 2) / 255, stride=2)
    for kernel in (2, 4):
        x = nn.functional.max_pool2d(x, kernel, 2)
        x = x + conv(conv(x.relu(), padding=1).relu(), padding=1)
    assert x.shape == (2, 32, 4, 4)
    expected = encoder.dense(x.relu().permute(0, 2, 3, 1).flatten(1)).relu()
    torch.testing.assert_close(encoder(stacks), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("network", "filters"),
    [
        ("nature", [48, 96, 96]),
        ("small-impala", [48] * 5),
        ("impala", [24] * 5 + [48] * 10),
    ],
)
def test_the_width_scale_multiplies_each_convolutions_filters(network, filters):
    settings = {"network": network, "width_scale": 1.5, "env_kwargs": {"side": 36}}
    with parts(**IMAGES | settings) as run:
        layers = run.model.encoder.modules()
        assert [each.out_channels for each in layers if isinstance(each, nn.Conv2d)] == filters


def test_the_impala_network_is_the_papers():
    with parts(
        **IMAGES
        | {"network": "impala", "layer_norm": False, "env_kwargs": {"side": 84}, "hidden_size": 256}
    ) as run:
        encoder = run.model.encoder
    convs = [each for each in encoder.modules() if isinstance(each, nn.Conv2d)]
    assert [conv.out_channels for conv in convs] == [16] * 5 + [32] * 10
    assert encoder.dense.weight.shape == (256, 11 * 11 * 32)
    stacks = torch.randint(256, (2, 84, 84, 4), dtype=torch.uint8)
    x, layers = stacks.permute(0, 3, 1, 2) / 255, iter(convs)

    def conv(x):
        layer = next(layers)
        return nn.functional.conv2d(x, layer.weight, layer.bias, padding=1)

    for _ in range(3):
        x = nn.functional.max_pool2d(conv(x), 3, 2, 1)
        for _ in range(2):
            x = x + conv(conv(x.relu()).relu())
    expected = encoder.dense(x.relu().permute(0, 2, 3, 1).flatten(1)).relu()
    torch.testing.assert_close(encoder(stacks), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("depth", [1, 4])
def test_an_mlp_has_the_depth_that_is_asked_for(depth):
    with parts(**VECTORS, hidden_layers=depth) as run:
        layers = [each for each in run.model.encoder.modules() if isinstance(each, nn.Linear)]
        x = expected = torch.randn(3, 4)
        for layer in layers[::2]:  # The others are the critic's.
            expected = layer(expected).tanh()
        assert len(layers) == 2 * depth and run.model.encoder.for_actor(x).equal(expected)
