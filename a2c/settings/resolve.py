"""Stacks the layers of settings, and refuses combinations that cannot work."""

from typing import Any

from a2c.errors import UsageError
from a2c.settings.config import SETTINGS, Config
from a2c.settings.presets import FAMILY_DEFAULTS, PRESETS, Layer, layer_for
from envs.interface import Interface, probe
from envs.make import emulator_family
from envs.registry import locate
from envs.spec import EnvSpec

SMALLEST_SIDE_FOR_NATURE = 36


def resolve(chosen: Layer, resumed: Layer | None = None) -> tuple[Config, EnvSpec, Interface]:
    """Lowest first: defaults, the family's, the preset, the resumed run's, the chosen ones."""
    if resumed is not None:
        _check_can_change(chosen, resumed)
        chosen = _without_stale_device(resumed, chosen) | chosen
    config = Config(**chosen)
    # The family sets the frame size and the frames show the family, so this may take two rounds.
    spec = env_spec(config)
    family = emulator_family(spec)
    traits = {family, "image"} if family else _traits(probe(spec))
    config = _stack(traits, chosen)
    spec = env_spec(config)
    interface = probe(spec)
    config = _stack({family or "", *_traits(interface)}, chosen)
    _check_combination(config, interface, family)
    return config, spec, interface


def env_spec(config: Config) -> EnvSpec:
    return locate(
        EnvSpec(
            config.env_name,
            config.env_kwargs,
            config.env_wrapper,
            config.max_episode_length,
            config.frame_size,
        )
    )


def _traits(interface: Interface) -> set[str]:
    frames = interface.frames
    traits = set() if interface.actions.choices else {"continuous"}
    if not frames.is_image:
        return traits | {"nested-image" if frames.inner_images else "vector"}
    if min(frames.shape[:2]) < SMALLEST_SIDE_FOR_NATURE:
        traits.add("tiny-image")
    return traits | {"image"}


def _stack(traits: set[str], chosen: Layer) -> Config:
    preset = PRESETS.get(chosen.get("preset") or "", {})
    return Config(**layer_for(traits, FAMILY_DEFAULTS) | layer_for(traits, preset) | chosen)


def _check_can_change(chosen: Layer, resumed: Layer) -> None:
    for name, value in chosen.items():
        setting = SETTINGS[name]
        before: Any = resumed.get(name, setting.default)
        if setting.fixed and value != before:
            raise UsageError(
                f"this run has {setting.flag} {before}, and its saved state depends on that, so "
                f"it cannot continue with {value}. Drop the flag, or start a new run from its "
                "weights with --init-from."
            )


def _without_stale_device(resumed: Layer, chosen: Layer) -> Layer:
    """A newly chosen device replaces the old choice, whichever flag made either."""
    device_settings = {"device", "no_cuda"}
    stale = device_settings if device_settings & chosen.keys() else set()
    return {name: value for name, value in resumed.items() if name not in stale}


def _check_combination(config: Config, interface: Interface, family: str | None) -> None:
    frames, batch = interface.frames, config.num_steps * config.num_processes
    images = [frames.shape] if frames.is_image else frames.inner_images
    smallest_side = min((min(shape[:2]) for shape in images), default=0)
    problems = {
        f"--num-frames {config.num_frames} is less than one update of --num-steps x "
        f"--num-processes = {batch} steps.": config.num_frames < batch,
        f"--no-cuda contradicts --device {config.device}.": (
            config.no_cuda and config.device not in ("auto", "cpu")
        ),
        f"--network {config.network} needs images, and {config.env_name} gives vectors. "
        "Use --network mlp.": not images and config.network != "mlp",
        f"--frame-size needs images, and {config.env_name} gives vectors.": (
            not images and not family and config.frame_size is not None
        ),
        f"--network nature needs images of {SMALLEST_SIDE_FOR_NATURE} pixels a side or more. "
        "Use --network small.": (
            config.network == "nature" and 0 < smallest_side < SMALLEST_SIDE_FOR_NATURE
        ),
        "--alpha is RMSprop's, and does nothing with this --optimizer.": (
            not config.optimizer.startswith("rmsprop") and config.alpha != SETTINGS["alpha"].default
        ),
    }
    for message, applies in problems.items():
        if applies:
            raise UsageError(message)
