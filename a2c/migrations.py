"""Turns a file of an earlier release into today's format when it is read.

Checkpoints, config.json and history.json carry `format_version`. To change what they hold, raise
`FORMAT_VERSION`, and add a step to the functions here. The values in a step are those of its own
format, and never follow today's defaults. docs/runs.md describes today's format.

`--help` reaches this module, so torch and Gymnasium are imported only where they are needed.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from a2c.envs.mario.ids import MarioId
from a2c.errors import UsageError

FORMAT_VERSION, VERSION_KEY = 2, "format_version"

# Takes the settings before and after a resume, and returns the earlier values of the changed ones.
Diff = Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]]

# A config.json of format 1 has no version. It is known by these keys, which all of them have.
FORMAT_1_KEYS = frozenset(
    """
    env_name env_kwargs env_wrapper num_processes num_stack frame_size colour crop button_combos
    max_episode_length clip_rewards normalize_obs normalize_rewards action_type mario_emulator
    load_from_previous_stage target_flag_rate preset num_frames num_steps gamma gae_lambda
    entropy_coef value_loss_coef optimizer lr lr_schedule eps alpha max_grad_norm epsilon seed
    network hidden_size recurrent_policy curiosity curiosity_eta curiosity_beta curiosity_lambda
    extrinsic_coef rank_reg_type rank_reg_coef save_sigmas encoder_from log_interval save_interval
    init_from eval_interval eval_episodes target_score score_window max_time vec_env num_workers
    num_threads env_timeout device no_cuda
    """.split()  # noqa: SIM905
)
# The settings that a file of format 1 may lack, with the values that such a run behaved as.
FORMAT_1_DEFAULTS: dict[str, Any] = {
    "info_keys": (),
    "obs_type": None,
    "protocol": None,
    "sticky_actions": None,
    "full_action_space": False,
    "terminal_on_life_loss": True,
    "noop_max": 30,
    "fire_reset": True,
    "normalizer": "classic",
    "action_scale": "bounds",
    "observation_mask": False,
    "stages": (),
    "algo": "a2c",
    "normalize_advantages": False,
    "ppo_epoch": 4,
    "num_mini_batch": 4,
    "clip_param": 0.1,
    "replay_ratio": 0.0,
    "replay_size": 50_000,
    "gradient_steps": 1,
    "kl_coef": 0.0,
    "random_shift": 0,
    "replay_method": "v-trace",
    "target_tau": 0.03,
    "weight_decay": 0.0,
    "network_kwargs": {},
    "hidden_layers": 2,
    "layer_norm": False,
    "amp": False,
    "objective": (),
    "frontier_steps": 0,
    "frontier_penalties": False,
    "self_imitation_coef": 0.0,
    "imitated_successes": 1,
    "frozen_network": None,
    "logger": (),
    "init_encoder_only": False,
    "eval_deterministic": False,
    "overlap": False,
    "n_step": None,
    "target_entropy": -0.75,
    "loo_coef": 0.0,
    "anneal_entropy": False,
    "weight_averaging": 0.0,
    "width_scale": 1.0,
    "expert": None,
    "demonstrations": None,
    "imitation_coef": 1.0,
    "imitation_steps": 200_000,
    "compile": None,
    "compile_after": None,
    "cuda_graphs": False,
    "eval_env_kwargs": {},
    "eval_processes": None,
    "unpublished_args": (),
}


class NewerFormat(UsageError):
    """A later release wrote the file."""


def version_of(content: Mapping[str, Any]) -> int:
    """Returns the format of a file that a run wrote, and refuses one of a later release."""
    version = content.get(VERSION_KEY, 1)
    if type(version) is not int or version < 1:
        raise UsageError(f"{VERSION_KEY} must be a whole number from 1, not {version!r:.40}.")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"it is of the newer checkpoint format {version}, and this version reads up to "
            f"{FORMAT_VERSION}. Upgrade the trainer."
        )
    return version


def is_run_config(content: Mapping[str, Any]) -> bool:
    """Returns whether a settings file is a run's config.json, and not one that a person wrote."""
    return VERSION_KEY in content or content.keys() >= FORMAT_1_KEYS


def migrate_config(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a run's config.json, without its version."""
    settings = {name: value for name, value in content.items() if name != VERSION_KEY}
    return _settings_to_2(settings) if version_of(content) == 1 else _without_idle_weight(settings)


def migrate_history(
    content: dict[str, Any], settings: Mapping[str, Any], diff: Diff
) -> dict[str, Any]:
    """Returns a run's history.json in today's format. Its `settings` are in that format already."""
    if version_of(content) > 1:
        return content
    parent = content["init_from"]
    if parent is not None:
        parent_settings = migrate_config(parent["settings"])
        history = migrate_history(parent["history"], parent_settings, diff)
        parent = parent | {"settings": parent_settings, "history": history}
    # Format 1 kept all settings from before each resume, and not only the changed ones.
    python_env = _hashed(content["python_env"])
    earlier = []
    after = dict(settings) | {"python_env": python_env}
    for resume in reversed(content["earlier"]):
        before = _settings_to_2(resume["settings"]) | {"python_env": _hashed(resume["python_env"])}
        changed = diff(before, after)
        if changed:
            earlier.append({"frames": resume["frames"], "settings": changed})
        after = before
    return {"python_env": python_env, "init_from": parent, "earlier": earlier[::-1]}


def migrate_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a checkpoint in today's format. It may change `content`."""
    if version_of(content) == 1:
        content["config"] = _settings_to_2(content["config"])
        _images_to_2(content["interface"])
        _action_scale_to_2(content["config"], content["interface"])
        _model_to_2(content["model"])
        content.setdefault("wrappers", [])
        if content.setdefault("training", None):
            _training_to_2(content["training"], content["config"])
            _successes_to_2(content["training"], content["interface"])
            _replay_to_2(content["training"]["collector"], content["config"])
    return content | {VERSION_KEY: FORMAT_VERSION}


def _settings_to_2(saved: Mapping[str, Any]) -> dict[str, Any]:
    settings = FORMAT_1_DEFAULTS | dict(saved)
    # Until sticky actions came, Mario ignored --noop-max, and its runs saved Atari's 30.
    if "sticky_actions" not in saved and MarioId.parse(str(saved.get("env_name"))):
        settings["noop_max"] = 0
    return _without_idle_weight(settings)


def _without_idle_weight(settings: dict[str, Any]) -> dict[str, Any]:
    """The rank penalty's weight was written out even without a penalty, also in early format 2."""
    return settings if settings.get("rank_reg_type") else settings | {"rank_reg_coef": None}


def _hashed(description: str | None) -> str | None:
    """The description of an environment from Python showed its short text arguments."""

    def digest(text: re.Match[str]) -> str:
        return "#" + hashlib.sha256(text[0].encode()).hexdigest()[:8] if '"' in text[0] else text[0]

    value = r'(?<==)(?:"(?:[^"\\]|\\.)*"|[^"(),]|, (?!\w+=))+'  # It ends at the next argument.
    return description and re.sub(value, digest, description)


def _images_to_2(interface: dict[str, Any]) -> None:
    """Marks the images that would be resized otherwise today, so the agent sees what it learnt.

    Format 1 also resized images of floats unasked, and skipped rows or columns where it made one
    side longer and the other shorter.
    """
    from a2c.envs import space_json
    from a2c.envs.observations import ObsPreprocessor

    space_json.check_size(interface["observation_space"])
    for leaf in _leaves(interface["observation_space"]):
        if "low" not in leaf or 0 in leaf["shape"]:
            continue
        preprocessor = ObsPreprocessor(space_json.from_plain(leaf))
        if not preprocessor.format.is_image:
            continue
        image: Any = preprocessor.parts[0].convert
        shorter, longer = sorted(image.size)
        side = interface["frame_size"] or (84 if longer > 128 else None)
        is_unasked = not interface["frame_size"] and image.format.dtype != "uint8"
        if side and (is_unasked or shorter < side < longer):
            leaf["resampled_to"] = side


def _leaves(space: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "dict" in space or "tuple" in space:
        for part in space.get("tuple") or dict(space.get("dict", ())).values():
            yield from _leaves(part)
    else:
        yield space


def _action_scale_to_2(settings: dict[str, Any], interface: dict[str, Any]) -> None:
    """In format 1, `auto` also took bounds such as 0 to 1e6 as loose, so it is spelt out there."""
    import numpy as np

    from a2c.envs import space_json
    from a2c.envs.actions import ActionMapper

    if settings["action_scale"] != "auto":
        return
    mapper = ActionMapper(space_json.from_plain(interface["action_space"]), "auto")
    was_loose = []
    for box in (part.space for part in mapper.parts if not part.nvec):
        low, high = (bound.astype(float).ravel().clip(-1e18, 1e18) for bound in (box.low, box.high))
        begins_near_zero = np.abs(np.clip(0, low, high)) <= (high - low) / 1000
        is_unbounded = (low <= -1e18) | (high >= 1e18)
        was_loose += (is_unbounded | ((high - low >= 99_999) & begins_near_zero)).tolist()
    if was_loose != mapper.is_loose.tolist():
        words = ["loose" if each else "bounds" for each in was_loose]
        settings["action_scale"] = ",".join(words)


def _model_to_2(model: dict[str, Any]) -> None:
    log_std = model.get("actor.log_std")
    if log_std is not None:
        # The policy had neither a learnt scale nor a limit on its mean.
        model["actor.log_scale"] = log_std.new_zeros(log_std.shape)
        model["actor.has_range"] = log_std.new_zeros(log_std.shape).bool()
        model["actor.bounds"] = log_std.new_tensor([[-1e18], [1e18]]).repeat(1, len(log_std))
    if "normaliser.is_measurement" in model:
        # The extremes were not kept. These lie near the mean, and leave the scaling as it was.
        mean, variance = model["normaliser.mean"], model["normaliser.variance"]
        deviation = (variance + (1e-6 * mean).square() + 1e-30).sqrt()
        model["normaliser.lowest"], model["normaliser.highest"] = mean - deviation, mean + deviation
        for name in ("count", "mean", "variance"):
            model[f"normaliser.inner.{name}"] = mean.new_zeros(mean.shape)


def _training_to_2(training: dict[str, Any], settings: dict[str, Any]) -> None:
    training.setdefault("ranks", 1)
    training.setdefault("evaluated_at", 0)
    training.setdefault("targets", {})
    training["has_eval_env"] = False
    training["collector"]["least_log_scale"] = 0.0
    games = "score_window" if settings["eval_interval"] is None else "eval_episodes"
    measure = {name: settings[name] for name in (games, "max_episode_length")}
    if settings["eval_interval"] and settings["eval_deterministic"]:
        measure["eval_deterministic"] = True
    training.setdefault("best_measure", measure)

    optimizer = training["optimizer"]
    optimizer.setdefault("skipped_steps", {})
    for by_parameter in optimizer.values():
        if isinstance(by_parameter, dict) and "actor.log_std" in by_parameter:
            by_parameter["actor.log_scale"] = _zeroed(by_parameter["actor.log_std"])

    scoreboard = training["scoreboard"]
    scoreboard["clipped_actions"] = [0, 0]
    latest = scoreboard["latest_rewards"]
    if isinstance(latest, dict):
        rows = range(len(scoreboard["running_rewards"]))
        scoreboard["latest_rewards"] = [latest.get(row, 0.0) for row in rows]
        scoreboard["has_ended"] = [row in latest for row in rows]


def _replay_to_2(collector: dict[str, Any], settings: dict[str, Any]) -> None:
    """The buffer held normalized rewards, and values in place of final observations."""
    replay = collector.get("replay")
    if not replay:
        return
    arrays = replay["arrays"]
    if settings["normalize_rewards"]:
        mean, variance = (collector["return_moments"][name] for name in ("mean", "variance"))
        if settings["normalizer"] == "robust":
            variance = (variance + 1e-30).maximum((mean / 5).square())
        else:
            variance = variance + 1e-8
        arrays["rewards"] = [piece * variance.sqrt() for piece in arrays["rewards"]]
    if settings["replay_method"] == "mac":
        arrays["truncated"] = [piece & False for piece in arrays["starts"]]
        replay["finals"] = None


def _successes_to_2(training: dict[str, Any], interface: dict[str, Any]) -> None:
    """Builds an archive from the one success of each level that self-imitation used to save.

    Such a success has no saved states and no action masks, so every action counts as allowed.
    """
    successes = training["objectives"].pop("self_imitation._extra_state", None)
    if not successes:
        return

    import torch

    from a2c.envs import space_json
    from a2c.envs.actions import ActionMapper

    levels = {}
    previous: list[int] = []
    for name, (_, actions, age) in successes.items():
        first = len(previous)
        previous += [-1, *range(first, first + len(actions) - 1)]
        levels[name] = {
            "frontier": {},
            "successes": [len(previous) - 1],
            "failures": [],
            "dead_ends": [],
            "is_won": True,
            "can_be_won": True,
            "has_states": False,
            "age": age,
            "steps_played": 0,
            "retry_steps": 200_000,
            "backward_steps": 16,
            "steps_due": 0,
        }
    count = len(previous)
    steps: dict[str, Any] = {
        "previous": previous,
        "observation": torch.cat([observations for observations, _, _ in successes.values()]),
        "action": torch.cat([actions for _, actions, _ in successes.values()]),
        "states": torch.zeros(0, dtype=torch.uint8),
        "state_sizes": [0] * count,
        "score": [0.0] * count,
        "stages_cleared": [0] * count,
        "cell": [None] * count,
        "error": [1.0] * count,
        "checksum": [0] * count,
        "conflicts": [0] * count,
    }
    size = 500 * count + steps["observation"].nbytes
    if interface["has_action_masks"]:
        mapper = ActionMapper(space_json.from_plain(interface["action_space"]), "bounds")
        steps["mask"] = torch.ones(count, sum(mapper.format.nvec), dtype=torch.bool)
        size += steps["mask"].nbytes
    training["collector"]["archive"] = {"steps": steps, "levels": levels, "games": [], "size": size}


def _zeroed(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _zeroed(part) for name, part in state.items()}
    return 0 * state
