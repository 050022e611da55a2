"""Does to batches of tensors what `ObsPreprocessor` and `ActionMapper` do to single arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.envs.actions import ActionMapper
from a2c.envs.nesting import choice_sizes
from a2c.envs.observations import ImageConverter, ObsPreprocessor, Part, VectorConverter
from a2c.envs.tensors import map_leaves


class Constants:
    """Turns NumPy constants into tensors on a device, and uploads each only once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, constant: Any) -> Tensor:
        array = np.asarray(constant)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
            if dtype == torch.float32 and array.ndim == 1 and (array == array[0]).all():
                array = array[0]  # A CPU broadcasts one number far faster than a short row.
            self._known[key] = torch.tensor(array).to(self.device, dtype)
        return self._known[key]


class TensorActions:
    """Turns the policy's rows [N, width] into new tensors, nested as the action space is."""

    def __init__(self, mapper: ActionMapper, constants: Constants) -> None:
        self._mapper = mapper
        self._constants = constants
        self._dtypes = [_torch_type(part.space.dtype) for part in mapper.parts]

    def __call__(self, rows: Tensor) -> Any:
        dtypes = iter(self._dtypes)
        actions = self._mapper.map_rows(rows.to(self._constants.device), self._constants)
        return map_leaves(lambda leaf: leaf.to(next(dtypes)), actions)


class TensorObservations:
    """Turns a batch of observations into one tensor [B, ...] of the preprocessor's format."""

    def __init__(self, preprocessor: ObsPreprocessor, constants: Constants) -> None:
        self._parts = preprocessor.parts
        self._constants = constants
        self._resize_weights = {
            part.path: [constants(_area_weights(part.convert, axis)) for axis in (0, 1)]
            for part in self._parts
            if isinstance(part.convert, ImageConverter) and part.convert.resize_to
        }

    def __call__(self, batch: Any, rows: Tensor | None = None) -> Tensor:
        """Converts these `rows`, or all. The result may be a view of the simulator's own tensor."""
        pieces = []
        for part in self._parts:
            values = torch.as_tensor(part.pick(batch), device=self._constants.device)
            if rows is not None:
                values = values[rows]
            if isinstance(part.convert, ImageConverter):
                piece = self._images(part, part.convert, values)
            else:
                piece = self._vectors(part, part.convert, values)
            pieces.append(piece if part.convert.rescale == 1 else piece * part.convert.rescale)
        if len(pieces) == 1:
            return pieces[0]
        scaled = [piece / 255 if piece.dtype == torch.uint8 else piece for piece in pieces]
        return torch.cat([piece.flatten(1) for piece in scaled], 1)

    def _vectors(self, part: Part, converter: VectorConverter, values: Tensor) -> Tensor:
        count = len(values)
        if not converter.is_one_hot:
            return values.reshape(count, part.size).float()
        space: Any = part.space
        sizes = np.array(choice_sizes(space))
        offsets = sizes.cumsum() - sizes - np.ravel(space.start)
        columns = values.reshape(count, len(sizes)).long() + self._constants(offsets)
        return torch.zeros(count, part.size, device=values.device).scatter_(1, columns, 1.0)

    def _images(self, part: Part, converter: ImageConverter, values: Tensor) -> Tensor:
        dtype = getattr(torch, converter.format.dtype)
        images = values.reshape(len(values), *(part.space.shape or ())).to(dtype)
        if converter.channels_first:
            images = images.movedim(1, 3)
        images = images.reshape(*images.shape[:3], -1)
        if not converter.resize_to:
            return images
        down, across = self._resize_weights[part.path]
        resized = torch.einsum("yh,bhwc,xw->byxc", down, images.float(), across)
        return (resized.round() if dtype == torch.uint8 else resized).to(dtype)


def _area_weights(converter: ImageConverter, axis: int) -> np.ndarray:
    """Returns OpenCV's weights [new, old] along one axis, found by resizing one line at a time.

    torch's own area mode has other weights, unless the old size is a multiple of the new.
    """
    assert converter.resize_to
    columns = []
    for line in range(converter.size[axis]):
        picture = np.zeros(converter.size, np.float32)
        picture.swapaxes(0, axis)[line] = 1
        resized = converter.resize(picture, converter.resize_to)
        columns.append(resized.swapaxes(0, axis)[:, 0, 0])
    return np.stack(columns, 1)


def _torch_type(dtype: Any) -> torch.dtype:
    """torch can do little with unsigned types that are wider than a byte."""
    is_rare = dtype.kind == "u" and dtype.itemsize > 1
    return torch.int64 if is_rare else getattr(torch, dtype.name)
