"""--init-from brings the network and the preprocessing along with the weights."""

import pytest
import torch

import a2c
from tests.own_parts import OWN
from tests.running import ROOT, TOY, call, saved, train

RESULTS = ROOT / "results"


def test_the_shipped_mario_agent_needs_no_preset():
    source = RESULTS / "mario-fast" / "agent.pt"
    config = a2c.resolve(a2c.Config(init_from=source, world=1, stage=2))
    found = config.network, config.hidden_size, config.frame_size, config.colour
    assert found == ("small", 256, 42, True) and config.normalize_obs
    assert (config.optimizer, config.env_name) == ("rmsprop", "SuperMarioBros-1-2-v0")


def test_the_source_outranks_a_preset_and_a_flag_outranks_the_source():
    pong = {"init_from": RESULTS / "pong" / "agent.pt"}
    config = a2c.resolve(a2c.Config(**pong, preset="fast"))
    assert (config.network, config.frame_size, config.optimizer) == ("nature", None, "soap")
    with pytest.raises(a2c.UsageError, match="it has network='nature'"):
        a2c.resolve(a2c.Config(**pong, network="small"))


def test_the_encoder_alone_goes_to_a_game_with_other_actions(tmp_path):
    source = RESULTS / "pong-fast" / "agent.pt"
    breakout = {"env_name": "BreakoutNoFrameskip-v4", "init_from": source, "lr": 0}
    breakout |= {"num_processes": 1, "num_frames": 5}
    with pytest.raises(a2c.UsageError, match="add init_encoder_only=True"):
        train(tmp_path, **breakout)
    before = torch.load(source, weights_only=True)["model"]
    after = saved(train(tmp_path, **breakout, init_encoder_only=True))["model"]
    assert {name for name in after if after[name].equal(before[name])} == {
        name for name in after if name.startswith("encoder.")
    }


@pytest.mark.parametrize(
    "network", [{"network": OWN + "Plain", "network_kwargs": {"width": 3}}, {}]
)
def test_an_own_network_and_a_frozen_encoder_come_along(tmp_path, network):
    task = {"env_name": TOY + "BrightSide-v0", "num_frames": 80}
    assert call("pretrain-encoder", out=tmp_path / "encoder.pt", network="small", **task) == 0
    network = network | {"normalize_obs": False}  # Its statistics would move without learning.
    first = train(tmp_path / "first", **task, **network, encoder_from=tmp_path / "encoder.pt")
    (tmp_path / "encoder.pt").unlink()
    second = train(tmp_path / "second", **task, init_from=first, lr=0)
    torch.testing.assert_close(saved(second)["model"], saved(first)["model"], rtol=0, atol=0)
