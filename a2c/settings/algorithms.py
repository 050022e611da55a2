"""The table of algorithms, with the defaults and the rules of their settings.

These stand apart from each algorithm's code, so that a run is checked before torch is imported.
"""

from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any

from a2c.errors import UsageError

if TYPE_CHECKING:
    from a2c.envs.env_spaces import EnvSpaces

Overrides = dict[str, Any]
Settings = Any  # A `Config`, whose module imports this one.
USUAL_WIDTH = 32  # PPO's default rate suits actions of up to this many numbers.
SHORT_ROLLOUT, LEAST_ROLLOUTS_KEPT = 32, 4
MOST_REPLAYED_NUMBERS = 300_000 * 42 * 42  # Larger images get a shorter buffer by default.


@dataclass(frozen=True)
class Rules:
    """Names an algorithm's class. Subclass it only if the algorithm's settings have rules."""

    path: str  # As module:Class.
    own_settings: tuple[str, ...] = ()  # They are refused with any other algorithm.
    defaults: dict[str, Overrides] = field(default_factory=dict)  # By the environment's traits.

    def check(self, config: Settings, ranks: int) -> None:
        """Raises `UsageError` if the algorithm cannot work with these settings."""

    def fitted(self, config: Settings, ranks: int = 1) -> Overrides:
        """Returns values for its own settings that suit one of `ranks` parts of the rollout."""
        return {}

    def defaults_for_spaces(self, config: Settings, spaces: "EnvSpaces") -> Overrides:
        """Returns the defaults that suit the environment's observations and actions."""
        return {}

    def defaults_for_simulator(self, config: Settings) -> Overrides:
        """Returns the defaults that suit a simulator, which may have thousands of environments."""
        return {}

    def steps_in_memory(self, config: Settings) -> tuple[float, int]:
        """Returns the steps in a batch and those that are kept for later, over all ranks."""
        return config.num_steps * config.num_processes, 0


class PpoRules(Rules):
    def check(self, config: Settings, ranks: int) -> None:
        most, unit = _most_minibatches(config)
        if config.optimizer == "kfac":
            raise UsageError(
                "--algo ppo cannot use K-FAC, whose trust region is for one step on each rollout. "
                "Use --algo acktr, or another --optimizer."
            )
        if config.num_mini_batch > most:
            raise UsageError(
                f"--num-mini-batch {config.num_mini_batch} is more than the {most} {unit}. "
                "Lower it."
            )
        if ranks > 1 and config.recurrent_policy and config.rank_reg_type:
            raise UsageError(
                "--rank-reg-type cannot go with PPO's LSTM on several ranks, because its penalty "
                "needs every environment, and a minibatch has only some. Drop one of them."
            )

    def fitted(self, config: Settings, ranks: int = 1) -> Overrides:
        count = min(config.num_mini_batch, _most_minibatches(config)[0])
        return {"num_mini_batch": max(1, count // ranks)}

    def defaults_for_spaces(self, config: Settings, spaces: "EnvSpaces") -> Overrides:
        width = spaces.actions.width
        # A step's KL divergence grows with the width, and with the square of the rate.
        return {"lr": config.lr * (USUAL_WIDTH / width) ** 0.5} if width > USUAL_WIDTH else {}

    def defaults_for_simulator(self, config: Settings) -> Overrides:
        # 2,048 steps of each would leave a whole run only a few updates.
        steps = max(config.num_steps // config.num_processes, config.num_mini_batch, SHORT_ROLLOUT)
        return {"num_steps": min(steps, config.num_steps)}

    def steps_in_memory(self, config: Settings) -> tuple[float, int]:
        steps = config.num_steps * config.num_processes
        # Objectives first see the whole rollout.
        return steps if minibatch_unit(config) == "sequences" else steps / config.num_mini_batch, 0


def minibatch_unit(config: Settings) -> str:
    """Returns what PPO's minibatches are made of: steps, sequences or environments."""
    if config.recurrent_policy:
        return "environments"
    # Self-imitation is the one objective that does not read the rollout.
    return "sequences" if config.curiosity or config.rank_reg_type or config.objective else "steps"


def _most_minibatches(config: Settings) -> tuple[int, str]:
    match minibatch_unit(config):
        case "environments":
            return config.num_processes, "environments, which an LSTM's minibatches take whole"
        case "sequences":
            return (
                config.num_steps,
                "--num-steps, which minibatches split when there are objectives",
            )
    return config.num_steps * config.num_processes, "steps in a rollout"


class ReplayRules(Rules):
    def check(self, config: Settings, ranks: int) -> None:
        obstacle = None
        if config.algo != "a2c":
            obstacle = f"--algo {config.algo}, since it is a part of A2C"
        elif config.recurrent_policy:
            obstacle = "--recurrent-policy, whose old states are not stored"
        elif config.optimizer == "kfac":
            obstacle = "K-FAC, whose Fisher matrix is of the fresh rollout"
        if obstacle:
            raise UsageError(
                f"replay, which --preset turbo also uses, cannot go with {obstacle}. To learn "
                "without replay, give --replay-ratio 0."
            )
        if config.replay_size < (least := _least_replay_size(config)):
            raise UsageError(
                f"--replay-size {config.replay_size} is too small. It must hold --num-steps + "
                f"--num-stack steps of each environment, which is {least}."
            )

    def defaults_for_simulator(self, config: Settings) -> Overrides:
        least = LEAST_ROLLOUTS_KEPT * _least_replay_size(config)
        return {"replay_size": max(config.replay_size, least)}

    def steps_in_memory(self, config: Settings) -> tuple[float, int]:
        rollouts = max(1, (1 + config.replay_ratio) / config.gradient_steps)
        return rollouts * config.num_steps * config.num_processes, config.replay_size


class MacRules(ReplayRules):
    def defaults_for_spaces(self, config: Settings, spaces: "EnvSpaces") -> Overrides:
        least = LEAST_ROLLOUTS_KEPT * _least_replay_size(config)
        fitting = MOST_REPLAYED_NUMBERS // prod(spaces.observations.shape)
        return {
            "replay_size": max(min(config.replay_size, fitting), least),
            "normalize_advantages": False,
            # The critic's bins are fine only for small values.
            "normalize_rewards": config.normalize_rewards or not config.clip_rewards,
        }


def _least_replay_size(config: Settings) -> int:
    return int((config.num_steps + config.num_stack) * config.num_processes)


# These are from OpenAI Baselines' ppo2, for Atari and for MuJoCo. For vectors the rate stays
# constant, as in Stable-Baselines3.
PPO_DEFAULTS: dict[str, Overrides] = {
    "any": {
        "num_processes": 8,
        "num_steps": 128,
        "optimizer": "adam",
        "lr": 2.5e-4,
        "lr_schedule": "linear",
        "gae_lambda": 0.95,
        "normalize_advantages": True,
        "log_interval": 1,
        "save_interval": 100,
    },
    "vector": {
        "num_processes": 1,
        "num_steps": 2048,
        "ppo_epoch": 10,
        "num_mini_batch": 32,
        "clip_param": 0.2,
        "lr": 3e-4,
        "lr_schedule": "constant",
        "entropy_coef": 0.0,
        "normalize_obs": True,
        "normalize_rewards": True,
    },
    # An LSTM's minibatches are whole environments, so it needs several.
    "recurrent": {"num_processes": 8, "num_steps": 128, "num_mini_batch": 4},
}

# The values of --algo.
ALGORITHMS = {
    "a2c": Rules("a2c.algorithms.a2c:A2C"),
    "ppo": PpoRules(
        "a2c.algorithms.ppo:PPO", ("ppo_epoch", "num_mini_batch", "clip_param"), PPO_DEFAULTS
    ),
}
# --replay-ratio turns A2C into one of these, by --replay-method.
REPLAY_SETTINGS = ("replay_size", "gradient_steps", "kl_coef", "random_shift", "replay_method")
REPLAY_METHODS = {
    "v-trace": ReplayRules("a2c.algorithms.replay:ReplayA2C"),
    "mac": MacRules("a2c.algorithms.mean_actor_critic:MeanActorCritic"),
}


def rules_of(config: Settings) -> Rules:
    """Returns the entry of the algorithm that resolved settings ask for."""
    return REPLAY_METHODS[config.replay_method] if config.replay_ratio else ALGORITHMS[config.algo]


def algorithm_defaults(name: str) -> dict[str, Overrides]:
    """Returns the defaults that come with a value of --algo, by the environment's traits."""
    return ALGORITHMS[name].defaults if name in ALGORITHMS else {}
