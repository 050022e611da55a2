"""Whether saved weights fit the environment and the network that they are wanted for."""

from typing import TYPE_CHECKING

from a2c.errors import UsageError
from a2c.settings.config import SETTINGS, Config
from envs.interface import Interface

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint

NETWORK_SETTINGS = ("network", "hidden_size", "recurrent_policy", "num_stack", "normalize_obs")
# What a frozen encoder was trained to see. A run takes these from the encoder's file.
ENCODER_SETTINGS = ("network", "frame_size", "colour", "crop")


def check_same_spaces(source: object, then: Interface, now: Interface, env_name: str) -> None:
    if (then.frames, then.actions) != (now.frames, now.actions):
        raise UsageError(
            f"{source} is of a different game or preprocessing: it had frames of "
            f"{then.frames.shape} and the actions {then.action_space}, but {env_name} has "
            f"{now.frames.shape} and {now.action_space}."
        )


def check_donor(
    donor: "Checkpoint", config: Config, interface: Interface, encoder: "Checkpoint | None"
) -> None:
    source = f"{donor.path} ({donor.settings.get('env_name')})"
    check_same_spaces(source, donor.interface, interface, config.env_name)
    _check_same_settings(donor, config, NETWORK_SETTINGS)
    if bool(donor.coder) != bool(config.encoder_from):
        fix = "Give it to --encoder-from too." if donor.coder else "Drop --encoder-from."
        raise UsageError(f"only one of {donor.path} and this run has a frozen encoder. {fix}")
    pairs = zip(donor.coder.values(), encoder.coder.values(), strict=False) if encoder else ()
    if not all(theirs.equal(ours) for theirs, ours in pairs):
        raise UsageError(
            f"{donor.path} learnt from another encoder. Give it to --encoder-from too."
        )


def check_encoder(encoder: "Checkpoint", config: Config, interface: Interface) -> None:
    _check_same_settings(encoder, config, ENCODER_SETTINGS)
    if encoder.interface.frames != interface.frames:
        raise UsageError(
            f"{encoder.path} encodes frames of {encoder.interface.frames.shape}, and "
            f"{config.env_name} gives {interface.frames.shape}. Pretrain one on this game."
        )


def _check_same_settings(saved: "Checkpoint", config: Config, names: tuple[str, ...]) -> None:
    for name in names:
        theirs = saved.settings.get(name, SETTINGS[name].default)
        if theirs != getattr(config, name):
            raise UsageError(
                f"{saved.path} is of a different network: it has {SETTINGS[name].flag} {theirs}, "
                f"and this run has {getattr(config, name)}. Give the same."
            )
