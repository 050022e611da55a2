"""Does to batches of tensors what `ObsPreprocessor` and `ActionMapper` do to single arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c.envs.actions import ActionMapper
from a2c.envs.observations import ObsPreprocessor, Part
from a2c.envs.tensors import map_leaves


class Constants:
    """Turns NumPy constants into tensors on a device, and uploads each only once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, constant: Any) -> Tensor:
        array = np.asarray(constant)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._known:
            dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
            if dtype == torch.float32 and array.ndim == 1 and (array == array[0]).all():
                array = array[0]  # A CPU broadcasts one number far faster than a short row.
            self._known[key] = torch.tensor(array).to(self.device, dtype)
        return self._known[key]


class TensorActions:
    """Turns the policy's rows [N, width] into new tensors, nested as the action space is."""

    def __init__(self, mapper: ActionMapper, constants: Constants) -> None:
        self._mapper, self._constants = mapper, constants
        self._dtypes = [_torch_type(part.space.dtype) for part in mapper.parts]

    def __call__(self, rows: Tensor) -> Any:
        dtypes: Iterator[torch.dtype] = iter(self._dtypes)
        actions = self._mapper.map_rows(rows.to(self._constants.device), self._constants)
        return map_leaves(lambda leaf: leaf.to(next(dtypes)), actions)


class TensorObservations:
    """Turns a batch of observations into one tensor [B, ...] of the preprocessor's format."""

    def __init__(self, preprocessor: ObsPreprocessor, constants: Constants) -> None:
        self._parts, self._constants = preprocessor.parts, constants
        self._resizers = {
            part.path: [constants(each) for each in _area_weights(part)]
            for part in self._parts
            if getattr(part.convert, "resize_to", None)
        }

    def __call__(self, batch: Any, rows: Tensor | None = None) -> Tensor:
        """Converts these `rows`, or all. The result may be a view of the simulator's own tensor."""
        pieces = []
        for part in self._parts:
            values = torch.as_tensor(part.pick(batch), device=self._constants.device)
            convert = self._image if part.convert.format.is_image else self._vector
            piece = convert(part, values if rows is None else values[rows])
            pieces.append(piece if part.convert.rescale == 1 else piece * part.convert.rescale)
        if len(pieces) == 1:
            return pieces[0]
        return torch.cat([(x / 255 if x.dtype == torch.uint8 else x).flatten(1) for x in pieces], 1)

    def _vector(self, part: Part, values: Tensor) -> Tensor:
        space, count, (size,) = part.space, len(values), part.convert.format.shape
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return values.reshape(count, size).float()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        offsets = sizes.cumsum(dtype=np.int64) - sizes - np.ravel(space.start)
        columns = values.reshape(count, len(sizes)).long() + self._constants(offsets)
        return torch.zeros(count, size, device=values.device).scatter_(1, columns, 1.0)

    def _image(self, part: Part, values: Tensor) -> Tensor:
        image: Any = part.convert
        dtype = getattr(torch, image.format.dtype)
        images = values.reshape(len(values), *(part.space.shape or ())).to(dtype)
        if image.channels_first:
            images = images.movedim(1, 3)
        images = images.reshape(*images.shape[:3], -1)
        if weights := self._resizers.get(part.path):
            images = torch.einsum("yh,bhwc,xw->byxc", weights[0], images.float(), weights[1])
            images = (images.round() if dtype == torch.uint8 else images).to(dtype)
        return images


def _area_weights(part: Part) -> Iterator[np.ndarray]:
    """Yields OpenCV's weights [new, old] for the height and the width, as `predict` resizes.

    torch's own area mode has other weights, unless the old size is a multiple of the new.
    """
    image: Any = part.convert
    shape = part.space.shape or ()
    size = shape[1:3] if image.channels_first else shape[:2]
    for axis in (0, 1):
        columns = []
        for line in range(size[axis]):
            picture = np.zeros(size, np.float32)
            picture.swapaxes(0, axis)[line] = 1
            columns.append(image.resize(picture, image.resize_to).swapaxes(0, axis)[:, 0, 0])
        yield np.stack(columns, 1)


def _torch_type(dtype: Any) -> torch.dtype:
    """torch can do little with unsigned types that are wider than a byte."""
    is_rare = dtype.kind == "u" and dtype.itemsize > 1
    return torch.int64 if is_rare else getattr(torch, dtype.name)
