"""The settings that an environment family, an algorithm or a preset changes."""

from a2c.settings.algorithms import Overrides, algorithm_defaults
from a2c.settings.protocols import PROTOCOLS

# Keyed by the traits of an environment. Of two traits that both apply, the later one wins.
FAMILY_DEFAULTS: dict[str, Overrides] = {
    "no-emulator": {
        "normalize_obs": True,
        "normalize_rewards": True,
        "normalizer": "robust",
        "action_scale": "auto",
        "frontier_penalties": True,
    },
    # Without it, a critic that is wrong everywhere can drive the policy to one action.
    "no-emulator-or-preset": {"normalize_advantages": True},
    # Without it, a critic on unbounded features can chase its own estimates upwards.
    "convolutions-without-emulator-or-preset": {"layer_norm": True},
    "image-for-own-encoder": {"normalize_obs": False},  # It may be pretrained on plain pixels.
    "vector": {"network": "mlp", "hidden_size": 64, "num_stack": 1},
    "nested-image": {"network": "small", "hidden_size": 256, "num_stack": 1},
    "image-that-nature-crops": {"network": "small", "hidden_size": 256},
    "tiny-image": {"network": "small", "hidden_size": 128},
    "stacked-image": {"num_stack": 1},
    "continuous": {"entropy_coef": 0.0},
    "mask-in-observation": {"observation_mask": True},
    "atari": {"clip_rewards": True},
    "retro": {"clip_rewards": True},
    "mario": {"action_type": "simple", "mario_emulator": "nes-py", "gamma": 0.9, "noop_max": 0},
}

# What a run outside the emulators gets by default, and one of an earlier release did not.
SCALING_SETTINGS = {*FAMILY_DEFAULTS["no-emulator"], "normalize_advantages", "layer_norm"}

# The defaults that come with one value of another setting.
COMPANION_DEFAULTS: dict[tuple[str, str], Overrides] = {
    # A ratio of singular values is far steeper than their difference.
    ("rank_reg_type", "maxdividemin"): {"rank_reg_coef": 1e-6},
    ("network", "impala"): {"hidden_size": 256},
    ("network", "small-impala"): {"hidden_size": 256},
}

FAST: dict[str, Overrides] = {
    "any": {
        "optimizer": "soap",
        "lr": 1e-3,
        "eps": 1e-8,
        "lr_schedule": "inverse",
        "gae_lambda": 0.8,
        "entropy_coef": 0.002,
        "normalize_obs": True,
    },
    "image": {"network": "small", "hidden_size": 256},
    "atari": {"frame_size": 42},
    "retro": {"frame_size": 42},
    "mario": {
        "frame_size": 42,
        "colour": True,  # In grey, Mario is as bright as the sky.
        "num_steps": 10,
        "gamma": 0.95,
        "gae_lambda": 0.9,
        "entropy_coef": 0.01,
        "normalize_rewards": True,
    },
}

TURBO: dict[str, Overrides] = {
    **FAST,
    "any": {
        **FAST["any"],
        "replay_ratio": 3.0,
        "replay_size": 10_000,
        "gradient_steps": 2,
        "kl_coef": 0.1,
        "layer_norm": True,
        "normalize_advantages": True,
        # Standardized advantages are about ten times as large as raw ones, and so are these.
        "entropy_coef": 0.02,
        "value_loss_coef": 5.0,
        "max_grad_norm": 5.0,
    },
    "mario": {
        **FAST["mario"],
        "mario_emulator": "retro",
        "action_type": "simple-down",
        "frontier_steps": 1000,
        "self_imitation_coef": 300.0,  # One wrong action in hundreds can lose the game.
        "num_processes": 4,
        "num_steps": 20,
        "gamma": 0.97,
        "entropy_coef": 0.05,
    },
    # The archive finds the way, so imitation gets frequent steps and outweighs all else.
    "mario-by-heart": {
        "self_imitation_coef": 1e5,
        "num_steps": 5,
        "replay_ratio": 1.0,
        "gradient_steps": 1,
        "lr_schedule": "imitation",
    },
    "mario-with-noise": {
        "self_imitation_coef": 0.1,
        "imitated_successes": 16,
        # A high rate learns sooner, but its noise then causes most of the deaths.
        "lr_schedule": "linear",
        "num_frames": 1_000_000,
    },
    "mac-on-screens": {"replay_method": "mac", "network": "small-impala", "random_shift": 2},
    "mac": {
        "num_processes": 16,
        "num_steps": 5,
        "replay_size": 300_000,
        "gradient_steps": 3,
        "kl_coef": 0.0,
        "entropy_coef": 0.01,
        "value_loss_coef": 1.0,
        "max_grad_norm": 10.0,
        "weight_decay": 0.1,
    },
    "continuous": {"entropy_coef": 0.0, "kl_coef": 0.15},
    "vector": {
        "hidden_size": 128,
        "num_processes": 8,
        "num_steps": 16,
        "replay_ratio": 15.0,
        "replay_size": 50_000,
        "gradient_steps": 4,
        "gamma": 0.997,  # A fall must count against the steps that led to it, hundreds earlier.
        "gae_lambda": 0.95,
        "entropy_coef": 0.0,
        "value_loss_coef": 0.5,
        "max_grad_norm": 0.5,
        "normalize_rewards": True,
    },
}

PRESETS: dict[str, dict[str, Overrides]] = {
    "fast": FAST,
    "turbo": TURBO,
    "a3c-atari": {
        "any": {
            "recurrent_policy": True,
            "hidden_size": 256,
            "num_stack": 1,
            "normalize_obs": True,
            "optimizer": "adam",
            "lr": 1e-3,
            "num_steps": 20,
            "value_loss_coef": 0.25,
        },
        "image": {"network": "a3c-elu", "frame_size": 42},
        "atari": {"crop": True},
    },
    "a3c-mario": {
        "any": {
            "recurrent_policy": True,
            "hidden_size": 512,
            "optimizer": "adam",
            "lr": 7e-4,
            "num_steps": 10,
            "normalize_obs": True,
            "normalize_rewards": True,
            "gamma": 0.9,
        },
        "image": {"network": "a3c-relu"},
        "mario": {"action_type": "complex"},
    },
    "acktr": {
        "any": {
            "optimizer": "kfac",
            "lr": 0.25,
            "max_grad_norm": 0.0,
            "num_processes": 32,
            "num_steps": 20,
        },
    },
    "curiosity": {
        "any": {"curiosity": True, "optimizer": "adam", "num_steps": 20, "normalize_obs": True},
        "image": {"network": "a3c-elu", "hidden_size": 256, "frame_size": 42},
        "mario": {"gamma": 0.95},
    },
}
# The game that a preset is named for, where that is not the default one.
PRESET_GAMES = {"a3c-mario": "SuperMarioBros-1-1-v0"}
# Each of these brings in the settings of an earlier run.
EARLIER_RUN_SETTINGS = (
    "resume",
    "auto_resume",
    "init_from",
    "load_from_previous_stage",
    "encoder_from",
)


def overrides_for(traits: set[str], layers: dict[str, Overrides]) -> Overrides:
    """Merges the entries for an environment's `traits`, and the entry `any`. Later ones win."""
    merged: Overrides = {}
    for trait, layer in layers.items():
        if trait == "any" or trait in traits:
            merged |= layer
    return merged


def names_with_other_defaults(settings: Overrides) -> set[str]:
    """Returns the settings that, if left out beside these ones, may not get their plain default."""
    if any(settings[name] for name in EARLIER_RUN_SETTINGS):
        return set(settings)
    preset = "acktr" if settings["algo"] == "acktr" else settings["preset"]
    layers = [
        *FAMILY_DEFAULTS.values(),
        *companion_defaults(settings),
        *algorithm_defaults(settings["algo"]).values(),
        *PRESETS.get(preset, {}).values(),
        PROTOCOLS.get(settings["protocol"], {}),
    ]
    # Giving a timeout chooses the back end, and giving a game overrules --world and a preset.
    names = {"env_timeout"} if settings["vec_env"] is None else set()
    if preset in PRESET_GAMES or any(settings[name] for name in ("world", "stage", "stages")):
        names.add("env_name")
    return names.union(*layers)


def companion_defaults(settings: Overrides) -> list[Overrides]:
    """Returns the entries of `COMPANION_DEFAULTS` that these settings bring in."""
    entries = COMPANION_DEFAULTS.items()
    return [defaults for (name, value), defaults in entries if settings.get(name) == value]
