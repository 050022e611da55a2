"""The `pretrain-encoder` command."""

from dataclasses import replace
from math import ceil, prod
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from a2c.actor import Actor
from a2c.devices.hardware import choose_device, choose_threads, using_threads
from a2c.errors import UsageError
from a2c.evaluation import evaluation_fleet
from a2c.interrupts import StopRequest
from a2c.networks.autoencoder import Autoencoder
from a2c.networks.factory import build_model
from a2c.optim.flat import FlatParameters
from a2c.optim.rules import Adam
from a2c.runs import checkpoint
from a2c.runs.atomic import write_atomically
from a2c.runs.folder import as_path
from a2c.seeds import initialising
from a2c.settings.config import Config, saved_settings
from a2c.settings.resolve import resolve
from a2c.startup.compatibility import check_same_spaces
from a2c.startup.footprint import check_fits
from a2c.terminal import progress_bar, tell
from a2c.tools.files import output_path
from a2c.tools.frames import played_frames, screenshot_frames
from envs.vector.protocol import Fleet

BATCH_SIZE = 64
LEARNING_RATE = 1e-3
HELD_OUT_SHARE = 0.1
GAMES_AT_ONCE = 8
FRAMES_PICTURED = 8
# A code that never varies is scaled as if it had this share of the mean deviation.
CODE_STD_FLOOR = 0.1


def main(
    stop: StopRequest,
    *,
    out: str,
    agent: str | None,
    screenshots: str | None,
    num_frames: int,
    epochs: int,
    **chosen: Any,
) -> None:
    if agent and screenshots:
        raise UsageError("give --agent or --screenshots, not both.")
    actor = Actor.load(agent) if agent else None
    inherited = saved_settings(actor.config) | {"device": "auto"} if actor else {}
    config, spec, interface = resolve(inherited | chosen)
    if not interface.frames.is_image or config.network == "mlp":
        raise UsageError(f"an encoder needs images, and {config.env_name} does not give one.")
    if actor:
        check_same_spaces(agent, actor.interface, interface, config.env_name)
    check_fits(num_frames * prod(interface.frames.shape) * 4, "Lower --num-frames.")
    path, device = output_path(out, ".pt"), choose_device(config)

    fleet = Fleet(spec, interface, 1, config.seed, config.env_timeout)
    with using_threads(choose_threads(config, device)):
        if screenshots:
            frames = screenshot_frames(as_path(screenshots), fleet, num_frames)
        else:
            actor = actor or _random_actor(config, fleet)
            fleet = evaluation_fleet(fleet, GAMES_AT_ONCE)
            frames = played_frames(actor, fleet, num_frames, stop.requested)
        if stop.requested():
            tell("Stopped before training began, so nothing was written.")
            return
        if len(frames) < 2:
            raise UsageError("an encoder needs two frames at least: one is held out.")
        split = len(frames) - ceil(HELD_OUT_SHARE * len(frames))
        training, held_out = torch.from_numpy(frames).to(device).tensor_split([split])
        with initialising(config.seed):
            model = Autoencoder(config.network, interface.frames).to(device)
            _fit(model, training, epochs, stop)
        _report(model, held_out, path.with_suffix(".reconstructions.png"))
        _standardise_codes(model, training)
    weights = model.coder.state_dict(prefix=checkpoint.CODER)
    write_atomically(path, checkpoint.encode(config, interface, weights, None))
    tell(f"Wrote {path}")


def _random_actor(config: Config, fleet: Fleet) -> Actor:
    config = replace(config, network="mlp", hidden_size=1, num_stack=1, encoder_from=None)
    model = build_model(config, fleet.interface)
    model.actor.linear.weight.data.zero_()
    return Actor(config, fleet.interface, model)


def _fit(model: Autoencoder, frames: Tensor, epochs: int, stop: StopRequest) -> None:
    scale = model.coder.scale
    for batch in frames.split(BATCH_SIZE):
        model.coder.background += (batch * scale).sum(0) / len(frames)
    flat = FlatParameters(model.named_parameters())
    adam = Adam(flat, eps=1e-12)  # The errors of pixels from 0 to 1 give tiny gradients.
    with progress_bar(epochs * len(frames), "frames") as bar:
        for _ in range(epochs):
            for rows in torch.randperm(len(frames)).split(BATCH_SIZE):
                if stop.requested():
                    return
                flat.differentiate((model(frames[rows]) - frames[rows] * scale).square().mean())
                adam.step(LEARNING_RATE)
                bar.update(len(rows))


@torch.no_grad()
def _standardise_codes(model: Autoencoder, frames: Tensor) -> None:
    """Last of all: the decoder has learnt from the codes as they were."""
    codes = torch.cat([model.coder(batch) for batch in frames.split(BATCH_SIZE)])
    std = codes.std(0, correction=0)
    model.coder.code_mean.copy_(codes.mean(0))
    model.coder.code_std.copy_(std + CODE_STD_FLOOR * std.mean() + 1e-6)


@torch.no_grad()
def _report(model: Autoencoder, held_out: Tensor, picture_path: Path) -> None:
    originals = held_out * model.coder.scale
    rebuilt = torch.cat([model(batch) for batch in held_out.split(BATCH_SIZE)])
    error, baseline = ((x - originals).square().mean() for x in (rebuilt, model.coder.background))
    print(
        f"held-out mean squared error {error:.3g} on {len(held_out)} frames; "
        f"the mean frame alone gives {baseline:.3g}"
    )
    shown = np.linspace(0, len(held_out) - 1, FRAMES_PICTURED).round().tolist()
    rows = [torch.cat([each[int(i)] for i in shown], 1) for each in (originals, rebuilt)]
    pixels = (torch.cat(rows).clamp(0, 1) * 255).round().byte().numpy(force=True)
    bgr = pixels[..., ::-1] if pixels.shape[-1] == 3 else pixels[..., -1]
    enlarged = bgr.repeat(2, 0).repeat(2, 1)
    write_atomically(picture_path, cv2.imencode(".png", enlarged)[1].tobytes())
    tell(f"Wrote {picture_path}: held-out frames above, their reconstructions below.")
