"""The `pretrain-encoder` command, which trains an autoencoder and saves its encoder."""

from contextlib import closing, suppress
from dataclasses import replace
from math import ceil, prod
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from a2c.environments import best_back_end, open_envs, spaces_for
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.frames import part_of
from a2c.envs.make import make_env
from a2c.envs.observations import resize
from a2c.envs.vector.interface import VecEnvConfig, VecStep
from a2c.envs.wrapper_state import WrapperState
from a2c.errors import RunError, UsageError
from a2c.evaluation.games import for_evaluation, play_games
from a2c.evaluation.policy import InferencePolicy
from a2c.networks.actor_critic import build_model
from a2c.networks.encoders import Autoencoder
from a2c.optim.optimizers import Adam, FlatParameters
from a2c.runs import checkpoint
from a2c.runs.folder import as_path, write_atomically
from a2c.runs.output_files import output_path
from a2c.runs.torch_file import non_finite_tensors
from a2c.runs.trust import check_names
from a2c.runtime.devices import choose_device, choose_threads, using_threads
from a2c.runtime.process import StopRequest, usable_cores
from a2c.runtime.seeding import seeded_init
from a2c.runtime.terminal import CountingBar, log_info
from a2c.settings.config import Config, is_own_class, saved_settings
from a2c.settings.resolve import resolve
from a2c.startup.memory import check_fits

BATCH_SIZE = 64
LEARNING_RATE = 1e-3
HELD_OUT_SHARE = 0.1
GAMES_AT_ONCE = 8
IMAGES_PICTURED = 8
# A code that never varies is scaled as if it had this share of the mean deviation.
CODE_STD_FLOOR = 0.1


def pretrain_command(
    stop: StopRequest,
    *,
    out: str,
    agent: str | None,
    screenshots: str | None,
    num_frames: int,
    epochs: int,
    **chosen: Any,
) -> None:
    """`chosen` are the settings that describe the game."""
    if agent and screenshots:
        raise UsageError("give --agent or --screenshots, not both.")
    trust = chosen.get("trust", False)
    policy = InferencePolicy.load(agent, trust=trust) if agent else None
    inherited = saved_settings(policy.config) | {"device": "auto"} if policy else {}
    env_names = {name: inherited[name] for name in ("env_name", "env_wrapper") if policy}
    check_names(chosen, env_names, agent, trust=trust)

    def fit(config: Config, spaces: EnvSpaces) -> EnvSpaces:
        return spaces_for(agent, policy.spaces, spaces, config.env_name) if policy else spaces

    config, env, spaces, _ = resolve(inherited | chosen, fit=fit)
    if not spaces.observations.is_image or config.network == "mlp":
        raise UsageError(f"an encoder needs images, and {config.env_name} does not give one.")
    if is_own_class(config.network):
        raise UsageError("pretrain-encoder needs a built-in --network, such as nature or small.")
    check_fits(num_frames * prod(spaces.observations.shape) * 4, "Lower --num-frames.")
    path, device = output_path(out, ".pt"), choose_device(config.device, config.no_cuda)

    vec_config = VecEnvConfig(env, spaces, 1, config.seed, config.env_timeout)
    batch_size = config.num_steps * config.num_processes
    threads = choose_threads(device, config.network, config.hidden_size, batch_size)
    with using_threads(config.num_threads or threads):
        if screenshots:
            images = _screenshot_images(as_path(screenshots), vec_config, num_frames)
        else:
            policy = policy or _random_policy(config, spaces)
            images = _played_images(policy, vec_config, num_frames, stop)
        if stop.requested():
            log_info("Stopped before training began, so nothing was written.")
            return
        if len(images) < 2:
            raise UsageError("an encoder needs two frames at least: one is held out.")
        split = len(images) - ceil(HELD_OUT_SHARE * len(images))
        training, held_out = torch.from_numpy(images).to(device).tensor_split([split])
        with seeded_init(config.seed):
            model = Autoencoder(config.network, spaces.observations).to(device)
            _fit(model, training, epochs, stop)
        _report(model, held_out, path.with_suffix(".reconstructions.png"))
        _standardize_codes(model, training)
    weights = model.encoder.state_dict(prefix=checkpoint.FROZEN_ENCODER)
    if any(non_finite_tensors(dict(weights))):
        raise RunError("the encoder's weights are not finite, so nothing was written.")
    checkpoint.write(path, checkpoint.Contents(config, spaces, weights, WrapperState()))
    log_info(f"Wrote {path}")


def _fit(model: Autoencoder, images: Tensor, epochs: int, stop: StopRequest) -> None:
    scale = model.encoder.scale
    for batch in images.split(BATCH_SIZE):
        model.encoder.background += (batch * scale).sum(0) / len(images)
    flat = FlatParameters(model.named_parameters())
    adam = Adam(flat, eps=1e-12)  # The errors of pixels from 0 to 1 give tiny gradients.
    adam.lr.fill_(LEARNING_RATE)
    with CountingBar(epochs * len(images), "frames") as bar:
        for _ in range(epochs):
            for rows in torch.randperm(len(images)).split(BATCH_SIZE):
                if stop.requested():
                    return
                flat.backward((model(images[rows]) - images[rows] * scale).square().mean())
                adam.step()
                adam.after_step(flat.unused)
                bar.advance(len(rows))


@torch.no_grad()
def _standardize_codes(model: Autoencoder, images: Tensor) -> None:
    """This must come last, because the decoder has learnt from the codes as they were."""
    codes = torch.cat([model.encoder(batch) for batch in images.split(BATCH_SIZE)])
    std = codes.std(0, correction=0)
    model.encoder.code_mean.copy_(codes.mean(0))
    model.encoder.code_std.copy_(std + CODE_STD_FLOOR * std.mean() + 1e-6)


@torch.no_grad()
def _report(model: Autoencoder, held_out: Tensor, picture_path: Path) -> None:
    originals = held_out * model.encoder.scale
    rebuilt = torch.cat([model(batch) for batch in held_out.split(BATCH_SIZE)])
    error, baseline = ((x - originals).square().mean() for x in (rebuilt, model.encoder.background))
    print(
        f"held-out mean squared error {error:.3g} on {len(held_out)} frames; "
        f"the mean frame alone gives {baseline:.3g}"
    )
    shown = np.linspace(0, len(held_out) - 1, IMAGES_PICTURED).round().tolist()
    rows = [torch.cat([each[int(i)] for i in shown], 1) for each in (originals, rebuilt)]
    pixels = (torch.cat(rows).clamp(0, 1) * 255).round().byte().numpy(force=True)
    bgr = pixels[..., ::-1] if pixels.shape[-1] == 3 else pixels[..., -1]
    enlarged = bgr.repeat(2, 0).repeat(2, 1)
    write_atomically(picture_path, cv2.imencode(".png", enlarged)[1].tobytes())
    log_info(f"Wrote {picture_path}: held-out frames above, their reconstructions below.")


def _played_images(
    policy: InferencePolicy, vec_config: VecEnvConfig, count: int, stop: StopRequest
) -> np.ndarray:
    """Returns `count` observations in the order of play, so the last make a fair held-out set."""
    vec_config = for_evaluation(vec_config, GAMES_AT_ONCE, GAMES_AT_ONCE)
    form = vec_config.spaces.observations
    images, filled = np.empty((count, *form.shape), form.dtype), 0

    def keep_images(step: VecStep, finished: object) -> bool:
        nonlocal filled
        new = step.observations[~step.idle][: count - filled]
        images[filled : filled + len(new)] = new
        filled += len(new)
        bar.advance(len(new))
        return filled == count or stop.requested()

    envs = open_envs(best_back_end(vec_config, usable_cores()), vec_config, usable_cores())
    with closing(envs), CountingBar(count, "frames") as bar:
        play_games(policy, envs, 2**40, keep_images)
    return images[:filled]


def _random_policy(config: Config, spaces: EnvSpaces) -> InferencePolicy:
    config = replace(config, network="mlp", hidden_size=1, num_stack=1, encoder_from=None)
    model = build_model(config, spaces)
    model.actor.linear.weight.data.zero_()
    return InferencePolicy(config, spaces, model, WrapperState())


def _screenshot_images(folder: Path, vec_config: VecEnvConfig, max_count: int) -> np.ndarray:
    """Reads the pictures below `folder`, cropped and resized as the game's own screen is."""
    form = vec_config.spaces.observations
    if form.shape[-1] not in (1, 3):
        raise UsageError(f"screenshots cannot fill frames of {form.shape[-1]} channels.")
    if not folder.is_dir():
        raise UsageError(f"--screenshots {folder} is not a folder.")
    with closing(make_env(vec_config.env)) as env:
        seen_part = getattr(env.unwrapped, "seen_part", (0, 1))
    colours = cv2.COLOR_BGR2RGB if form.shape[-1] == 3 else cv2.COLOR_BGR2GRAY
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    images: list[np.ndarray] = []
    for path in files:
        with suppress(OSError, cv2.error):
            picture = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
            if picture is not None:
                seen = cv2.cvtColor(part_of(picture, seen_part), colours)
                images.append(resize(seen, form.shape[:2]))
        if len(images) == max_count:
            log_info(f"Reading no further than --num-frames {max_count}.")
            break
    log_info(f"Read {len(images)} screenshots, and skipped {len(files) - len(images)} other files.")
    return np.array(images) if form.dtype == "uint8" else np.array(images, np.float32) / 255
