"""The settings that an environment family or a preset changes."""

from typing import Any

Layer = dict[str, Any]

# Keyed by the traits of an environment. Of two traits that both apply, the later one wins.
FAMILY_DEFAULTS: dict[str, Layer] = {
    "vector": {"network": "mlp", "hidden_size": 64, "num_stack": 1},
    "nested-image": {"network": "small", "hidden_size": 256, "num_stack": 1},
    "tiny-image": {"network": "small", "hidden_size": 128},
    "continuous": {"entropy_coef": 0.0},
    "atari": {"clip_rewards": True},
}

PRESETS: dict[str, dict[str, Layer]] = {
    "fast": {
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
    },
}


def layer_for(traits: set[str], layers: dict[str, Layer]) -> Layer:
    merged: Layer = {}
    for trait, layer in layers.items():
        if trait == "any" or trait in traits:
            merged |= layer
    return merged
