"""Exports one step of an agent to ONNX. docs/agents.md lists its inputs and outputs."""

import json
import logging
import math
import warnings
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from a2c.envs.actions import ActionMapper
from a2c.envs.errors import one_line
from a2c.envs.nesting import Path
from a2c.envs.observations import ObsPreprocessor
from a2c.errors import RunError, UsageError
from a2c.evaluation.policy import InferencePolicy, StackNormalizer
from a2c.settings.allow_list import AllowList
from a2c.settings.config import saved_settings

TOLERANCE = 1e-3


class _OneStep(nn.Module):
    """The graph to export: from stacks of raw observations to actions in their own space."""

    def __init__(self, policy: InferencePolicy) -> None:
        super().__init__()
        self.model = policy.model
        self._spaces = policy.spaces
        self._actions = ActionMapper(policy.spaces.action_space, policy.config.action_scale)
        self._rescale = ObsPreprocessor(policy.spaces.observation_space).rescale
        layer = policy.wrapper_state.normalizer
        self.normalizer = StackNormalizer(policy, layer) if layer else nn.Identity()

    def forward(
        self, observations: Tensor, state: Tensor | None = None, action_masks: Tensor | None = None
    ) -> dict[str, Tensor]:
        mask_reader = self._spaces.observation_mask
        if mask_reader:
            newest = observations[..., -self._spaces.observations.shape[-1] :]
            observed_masks = mask_reader.read(newest.float(), _constant)
            action_masks = observed_masks if action_masks is None else observed_masks & action_masks
        if self._rescale != 1:
            observations = observations * self._rescale
        stacks = self.model.prepare_stacks(self.normalizer(observations))

        # The model takes sequences [T, B, ...], and this is a sequence of one step.
        starts = torch.zeros(1, stacks.shape[0], dtype=torch.bool)
        masks = None if action_masks is None else action_masks[None]
        output = self.model(stacks[None], state, starts, masks)

        distribution, outputs = output.distribution, {}
        likeliest = distribution.mode()[0]
        for part in self._actions.parts:
            action = part.map_rows(likeliest, _constant)
            is_real = part.space.dtype.kind == "f"
            outputs[_output_name(part.path)] = action if is_real else action.long()
        outputs["value"] = output.values[0]
        if self._spaces.actions.nvec:
            logits = distribution.logits[0]
            outputs["logits"] = logits[:, 0] if logits.shape[1] == 1 else logits
        if self._spaces.actions.reals:
            outputs["mean"] = distribution.mean[0]
            outputs["log_std"] = distribution.log_std.expand_as(distribution.mean)[0]
        if state is not None:
            outputs["next_state"] = output.state
        return outputs


def _constant(array: Any) -> Tensor:
    tensor = torch.tensor(np.asarray(array))
    return tensor.float() if tensor.is_floating_point() else tensor


def _output_name(path: Path) -> str:
    """Returns a name such as `actions.arm.0`. Odd keys are quoted, so that no two are equal."""
    keys = (key if isinstance(key, str) and key.isidentifier() else repr(key) for key in path)
    return ".".join(["actions", *keys])


@torch.no_grad()
def to_checked_onnx(policy: InferencePolicy, allowed: AllowList) -> bytes:
    """Returns the bytes of the ONNX file, once onnxruntime has given torch's outputs on it."""
    metadata = _preprocessing(policy, allowed)
    allowed.check_names()
    step = _OneStep(policy).eval()
    inputs, test_inputs = _random_inputs(policy, batch=2), _random_inputs(policy, batch=3)
    expected = step(**test_inputs)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        # stderr is hidden, since a failed export prints whole graphs there.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            program = torch.onnx.export(
                step,
                kwargs=inputs,
                output_names=list(expected),
                dynamic_shapes={name: {0: "batch"} for name in inputs},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(
            f"the network {policy.config.network} cannot be written as ONNX, since torch.export "
            "fails on it. The usual cause is len(x), where x.shape[0] would do. "
            f"({one_line(error.__cause__ or error)[:300]})"
        ) from error
    assert program is not None
    proto = program.model_proto
    _drop_debug_info(proto)
    for key, value in metadata.items():
        text = value if isinstance(value, str) else json.dumps(_as_json(value), allow_nan=False)
        proto.metadata_props.add(key=key, value=text)
    content: bytes = proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in test_inputs.items()})
    for name, output in zip(expected, outputs, strict=True):
        is_close = np.allclose(output, expected[name].numpy(), TOLERANCE, TOLERANCE)
        if not (is_close or name.startswith("actions")):  # Rounding can tip a tie between actions.
            raise RunError(f"onnxruntime's {name} differs from torch's, so nothing was written.")
    return content


def _drop_debug_info(message: Any) -> None:
    """Clears the exporter's notes throughout a protobuf, since they name the user's files."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _drop_debug_info(part)


def _as_json(value: Any) -> Any:
    """Returns a value as strict JSON can hold it, with lists for arrays and text for infinity."""
    if isinstance(value, dict):
        return {str(key): _as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set | bytes):
        return [_as_json(entry) for entry in value]
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # This is "Infinity", "-Infinity" or "NaN", which `float` reads.
    return str(value) if isinstance(value, complex) else value


def _preprocessing(policy: InferencePolicy, allowed: AllowList) -> dict[str, Any]:
    """Returns what a caller must know to make the graph's inputs. docs/agents.md lists it."""
    settings = allowed.settings(saved_settings(policy.config))
    spaces = policy.spaces.to_plain()
    obs_format = policy.spaces.observations
    is_square = obs_format.is_image and obs_format.shape[0] == obs_format.shape[1]
    described = {
        name: settings[name]
        for name in ("env_name", "env_kwargs", "env_wrapper", "num_stack", "colour", "crop")
    }
    return described | {
        "frame_size": obs_format.shape[0] if is_square else policy.spaces.frame_size,
        "observation_shape": obs_format.shape,
        "observation_dtype": obs_format.dtype,
        "observation_space": spaces["observation_space"],
        "action_space": spaces["action_space"],
        "wrapper_state": [
            {"name": layer.name, "state": allowed.layer(layer).state}
            for layer in policy.wrapper_state.needed_in_env()
        ],
        "config": settings,
    }


def _random_inputs(policy: InferencePolicy, batch: int) -> dict[str, Tensor]:
    obs_format, generator = policy.spaces.observations, policy.generator
    stack_shape = obs_format.stacked_shape(policy.model.num_stack)
    noise = torch.rand(batch, *stack_shape, generator=generator)
    inputs = {"observations": (noise / obs_format.scale).to(getattr(torch, obs_format.dtype))}
    if policy.config.recurrent_policy:
        inputs["state"] = policy.model.initial_state(batch).uniform_(-1, 1, generator=generator)
    part = policy.spaces.mask_part
    if policy.spaces.has_action_masks and not (part and part.is_alone):
        inputs["action_masks"] = torch.ones(batch, sum(policy.spaces.actions.nvec)).bool()
    return inputs
