"""Rebuilds the model that a checkpoint holds, without trusting the sizes that it declares."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvSetupError, one_line
from a2c.envs.wrapper_state.saved import filled_in
from a2c.errors import UsageError
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.factory import build_model
from a2c.runs.checkpoint import Checkpoint, reading
from a2c.settings.config import Config, is_own_class

# For tensors that a network makes and does not save, such as a head that it then replaces.
SPARE_BYTES = 2**27


def rebuild_model(config: Config, spaces: EnvSpaces, source: Checkpoint) -> ActorCritic:
    """Returns the model that `config` describes, with the weights of `source`."""
    with reading(source.path):
        try:
            with _at_most(2 * source.size + SPARE_BYTES):
                model = build_model(config, spaces)
        except UsageError as error:
            if not isinstance(error.__cause__, EnvSetupError):
                raise
            raise UsageError(
                f"{error} If the class has moved, name it with --network module:Class, or from "
                "Python with network=Class."
            ) from error
        load_state(model, source.model, config)
    return model


def load_state(module: nn.Module, weights: dict[str, Tensor], config: Config) -> None:
    """Loads `weights` into a model or a part of it. A misfit is put down to a user's class."""
    try:
        module.load_state_dict(filled_in(weights, module.state_dict))
    except RuntimeError as error:
        if not is_own_class(config.network):
            raise
        raise UsageError(
            f"its weights do not fit the network {config.network}. Use the class and the "
            f"--network-kwargs that it was trained with. ({one_line(error)[:400]})"
        ) from error


@contextmanager
def _at_most(size: int) -> Iterator[None]:
    """A layer registers its weights before it fills them, and so before they take up memory."""
    thread, left = threading.get_ident(), size

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal left
        if tensor is None or nn.parameter.is_lazy(tensor) or threading.get_ident() != thread:
            return
        if (left := left - tensor.numel() * tensor.element_size()) < 0:
            raise UsageError("its settings describe a network far larger than the file holds.")

    with (
        register_module_parameter_registration_hook(count),
        register_module_buffer_registration_hook(count),
    ):
        yield
