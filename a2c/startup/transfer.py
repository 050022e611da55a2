"""Fits a new run to the weights of --init-from or --encoder-from, or says why they cannot fit."""

from contextlib import suppress
from typing import TYPE_CHECKING

from a2c.environments import spaces_for
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.matching import match_spaces
from a2c.envs.wrapper_state.wrappers import check_has_wrappers
from a2c.errors import UsageError
from a2c.settings.config import SETTINGS, Config, is_own_class
from a2c.settings.recipes import Settings

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint

NETWORK_SETTINGS = (
    "network",
    "hidden_size",
    "hidden_layers",
    "layer_norm",
    "recurrent_policy",
    "num_stack",
    "normalize_obs",
    "normalizer",
)
WITH_DENSE_LAYER = ("nature", "small", "impala", "small-impala")
IMAGE_SETTINGS = ("frame_size", "colour", "crop")
# These give the outputs of the actor and the critic their meaning.
HEAD_SETTINGS = (
    "action_type",
    "button_combos",
    "full_action_space",
    "action_scale",
    "normalize_rewards",
)


def inherited_from_init(source: "Checkpoint", chosen: Settings) -> Settings:
    """Returns the network and the preprocessing that a run takes from --init-from."""
    names = [*NETWORK_SETTINGS, *IMAGE_SETTINGS, "obs_type"]
    names += () if chosen.get("init_encoder_only") else HEAD_SETTINGS
    if is_own_class(chosen.get("network", source.setting("network"))):
        names.append("network_kwargs")
    if not chosen.get("init_encoder_only") and source.setting("replay_method") != "mac":
        names.append("replay_method")  # It has no Q critic, so a preset may not choose one.
    inherited = {name: source.setting(name) for name in names}
    lacking = source.setting("unpublished_args")
    inherited["unpublished_args"] = tuple(x for x in lacking if x.startswith("network_kwargs."))
    if chosen.get("preset") or chosen.get("algo", "a2c") != "a2c":
        # Such a recipe may rely on scaled rewards.
        inherited = {k: v for k, v in inherited.items() if k != "normalize_rewards" or v}
    # Without one, the source was of another family, and this run's own default applies.
    return {k: v for k, v in inherited.items() if k != "action_type" or v is not None}


def inherited_from_encoder(encoder: "Checkpoint", network: str) -> Settings:
    """Returns the settings that a frozen encoder was trained under, for a run with `network`."""
    name = "frozen_network" if is_own_class(network) else "network"
    return {name: _frozen_network(encoder)} | {k: encoder.setting(k) for k in IMAGE_SETTINGS}


def spaces_for_init(source: "Checkpoint", config: Config, now: EnvSpaces) -> EnvSpaces:
    """Does what `spaces_for` does, for the agent of --init-from."""
    title = f"{source.path} ({source.setting('env_name')})"
    with_actions = not config.init_encoder_only
    try:
        return spaces_for(title, source.spaces, now, config.env_name, with_actions=with_actions)
    except UsageError as error:
        hint, wrappers = "", source.setting("env_wrapper")
        if wrappers and wrappers != config.env_wrapper:
            hint = f" It had --env-wrapper {', '.join(wrappers)}."
        with suppress(EnvSetupError):
            match_spaces(now, source.spaces, with_actions=False)
            hint = " To take its encoder alone, add --init-encoder-only."
        raise UsageError(f"{error}{hint}") from None


def check_init_checkpoint(
    source: "Checkpoint", config: Config, spaces: EnvSpaces, encoder: "Checkpoint | None"
) -> None:
    """Raises `UsageError` unless the weights of --init-from fit this run's network."""
    if not config.init_encoder_only:
        check_has_wrappers(source.wrapper_state.layers, spaces.wrapper_roles, is_changed=True)
        if config.replay_method == "mac" != source.setting("replay_method"):
            raise UsageError(
                f"{source.path} has no Q critic, and its policy would be lost in following a new "
                "one. Drop --replay-method mac, or add --init-encoder-only."
            )
    names = list(NETWORK_SETTINGS)
    if is_own_class(source.setting("network")) and is_own_class(config.network):
        # Loading the weights shows whether the rest fits.
        names = ["num_stack", "normalize_obs", "normalizer"]
    elif config.init_encoder_only and config.network in WITH_DENSE_LAYER:
        names.remove("recurrent_policy")  # The other encoders change with it.
    _check_same(source, {name: source.setting(name) for name in names}, config)
    if encoder and not source.frozen_encoder:
        raise UsageError(
            f"only one of {source.path} and this run has a frozen encoder. Drop --encoder-from."
        )
    ours = encoder.frozen_encoder.values() if encoder else ()
    if not all(a.equal(b) for a, b in zip(source.frozen_encoder.values(), ours, strict=False)):
        raise UsageError(f"{source.path} learnt from another encoder. Drop --encoder-from.")


def check_encoder(encoder: "Checkpoint", config: Config) -> None:
    """Raises `UsageError` unless the encoder of --encoder-from fits this run's network."""
    _check_same(encoder, inherited_from_encoder(encoder, config.network), config)


def _frozen_network(encoder: "Checkpoint") -> str:
    network: str = encoder.setting("frozen_network") or encoder.setting("network")
    return network


def _check_same(saved: "Checkpoint", theirs: Settings, config: Config) -> None:
    for name, value in theirs.items():
        if value != getattr(config, name):
            raise UsageError(
                f"{saved.path} is of a different network: it has {SETTINGS[name].flag} {value}, "
                f"and this run has {getattr(config, name)}. Give the same, or leave the flag out."
            )
