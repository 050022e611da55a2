"""Every kind of policy, optimiser and add-on, as settings that are quick to run."""

from tests.action_envs import ACTING
from tests.own_parts import OWN
from tests.running import TOY

# The limit is no multiple of the steps, so episodes are cut off all over the rollout.
SMALL = {"num_processes": 5, "num_steps": 4, "max_episode_length": 7, "hidden_size": 16}
# Most entries have no normalisers, as on an emulator. Those with `SCALED` have the defaults' own.
UNSCALED = dict.fromkeys(("normalize_obs", "normalize_rewards", "normalize_advantages"), False)
SCALED = dict.fromkeys(UNSCALED, True)
AS_IT_COMES = dict(SMALL)
SMALL |= UNSCALED
VECTORS = SMALL | {"env_name": "CartPole-v1"}
IMAGES = SMALL | {"env_name": TOY + "BrightSide-v0"}
REALS = SMALL | {"env_name": "Pendulum-v1"}
# Its mask is in the observation. The meta device's made-up actions do not keep to that.
MIXED = SMALL | {"env_name": ACTING + "Crane-v0", "env_kwargs": {"is_strict": False}}
TIGHTROPE = SMALL | {"env_name": TOY + "Tightrope-v0", "env_kwargs": {"length": 3}}
TIGHTROPE |= {"self_imitation_coef": 1.0}
# Its first success comes after the first functions have been recorded.
LATE_SUCCESS = TIGHTROPE | {"env_kwargs": {"length": 8}, "max_episode_length": 20}
PPO = {"algo": "ppo", "ppo_epoch": 2, "num_mini_batch": 3, "lr": 1e-4}
PPO |= {"normalize_advantages": True}
TURBO = {"preset": "turbo", "optimizer": "rmsprop", "eps": 1e-3, "lr": 1e-4}  # SOAP has a row.
TURBO |= {"replay_method": "v-trace", "normalize_advantages": True}
MAC = {"replay_method": "mac", "replay_ratio": 2, "gradient_steps": 2, "replay_size": 100}
MAC |= {"clip_rewards": True}
ONE_STEP = {"n_step": 1, "clip_rewards": False, "normalize_advantages": False}

# A new feature that computes belongs in this table. Devices, compiling and ranks go through it.
POLICIES = {
    "classic": IMAGES,
    "the defaults for vectors": AS_IT_COMES | {"env_name": "Acrobot-v1"},
    "the defaults for continuous actions": AS_IT_COMES | {"env_name": "Pendulum-v1"},
    "the defaults for images": AS_IT_COMES | {"env_name": TOY + "BrightSide-v0"},
    "the defaults of ppo": AS_IT_COMES | {"env_name": "Pendulum-v1"} | PPO,
    "mlp, rmsprop-tf, linear": VECTORS
    | {"optimizer": "rmsprop-tf", "lr_schedule": "linear", "num_frames": 200},
    "lstm, adam, gae": IMAGES
    | {"network": "a3c-elu", "recurrent_policy": True, "optimizer": "adam", "gae_lambda": 0.9},
    "normalisers, continuous": REALS | SCALED,
    "classic normalisers": IMAGES | SCALED | {"network": "small", "normalizer": "classic"},
    "masks, epsilon": SMALL | {"env_name": "Taxi-v4", "epsilon": 0.2},
    "nested, ragged choices": SMALL | SCALED | {"env_name": TOY + "Nested-v0", "num_stack": 2},
    "replay, mixed actions, curiosity, epsilon": MIXED
    | TURBO
    | {"replay_ratio": 1, "gradient_steps": 1, "curiosity": True, "epsilon": 0.2},
    "soap": IMAGES | {"network": "small", "optimizer": "soap", "normalize_obs": True},
    "kfac": IMAGES | {"preset": "acktr", "network": "a3c-relu", "num_steps": 8},
    "kfac, lstm, continuous": REALS | {"preset": "acktr", "recurrent_policy": True},
    "curiosity": IMAGES | {"curiosity": True},
    "curiosity, continuous": REALS | {"curiosity": True},
    "self-imitation": TIGHTROPE | {"frontier_steps": 10, "num_stack": 2, "normalize_obs": True},
    "maxminusmin": VECTORS | {"rank_reg_type": "maxminusmin", "rank_reg_coef": 0.1},
    "maxdividemin": IMAGES | {"rank_reg_type": "maxdividemin", "rank_reg_coef": 1e-3},
    "sigmas": VECTORS | {"save_sigmas": True},
    "frozen encoder": IMAGES | {"encoder_from": "unread.pt", "normalize_obs": True},
    "impala": IMAGES | {"network": "impala", "num_stack": 1},
    "deep mlp, normalised advantages": VECTORS | {"hidden_layers": 3, "normalize_advantages": True},
    "ppo": IMAGES | PPO | {"network": "small"},
    "ppo, lstm, continuous": REALS | SCALED | PPO | {"recurrent_policy": True},
    "ppo, masks, curiosity": SMALL
    | PPO
    | {"env_name": "Taxi-v4", "curiosity": True}
    | {"normalizer": "classic"},  # With a critic of 0, rounding decides its equal advantages.
    "replay": IMAGES
    | {"replay_ratio": 2, "network": "small-impala", "num_stack": 2, "normalize_obs": True}
    | {"random_shift": 2},
    "replay, continuous, curiosity": REALS
    | {"replay_ratio": 1, "curiosity": True, "replay_size": 35},
    "replay, curiosity, two steps": VECTORS
    | {"replay_ratio": 3, "gradient_steps": 2, "curiosity": True, "optimizer": "adam"},
    "replay, turbo": IMAGES | TURBO | {"replay_size": 60, "num_stack": 2, "normalize_obs": True},
    "replay, turbo, continuous": REALS | SCALED | TURBO | {"replay_ratio": 4.5},
    "replay, soap, imitation": TIGHTROPE
    | SCALED
    | {"preset": "turbo", "replay_method": "v-trace", "replay_ratio": 3, "eps": 1e-3},
    "mac, masks, weight decay": SMALL
    | MAC
    | {"env_name": "Taxi-v4", "num_stack": 2, "weight_decay": 0.1, "loo_coef": 1.0},
    "mac, continuous": REALS | MAC | SCALED | ONE_STEP,
    "mac, mixed actions": MIXED | MAC | {"num_stack": 2},
    "expert, mixed actions": MIXED | {"expert": ACTING + "lift", "num_stack": 2},
    "mac, shifts, averaging, annealing": IMAGES
    | MAC
    | {"network": "small-impala", "random_shift": 2, "weight_averaging": 0.5}
    | {"anneal_entropy": True, "lr_schedule": "linear"},
    "overlap, lstm, masks": SMALL
    | {"env_name": "Taxi-v4", "overlap": True, "recurrent_policy": True, "normalize_obs": True},
    # CartPole's equal rewards would all be centred to 0, and rounding would decide the advantages.
    "own network and objective": VECTORS
    | {"normalizer": "classic"}
    | SCALED
    | {"network": OWN + "Plain", "objective": OWN + "Predictor"},
}
