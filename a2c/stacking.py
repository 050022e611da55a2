"""Frame stacks: the last few frames side by side on the last axis, oldest first."""

import torch
from torch import Tensor


def push_frames(stacks: Tensor, frames: Tensor, starts: Tensor, out: Tensor) -> Tensor:
    """Writes the next stacks into `out`. Where `starts`, only zeros precede the new frame."""
    channels = frames.shape[-1]
    if channels < stacks.shape[-1]:
        # Shifting each whole stack by one frame's channels is one contiguous pass. The only
        # elements that it gets wrong are the new frame's, which are written next.
        keep = (~starts).to(stacks.dtype)[:, None]
        torch.mul(stacks.flatten(1)[:, channels:], keep, out=out.flatten(1)[:, :-channels])
        out[..., -channels:] = frames
    else:
        out.copy_(frames)
    return out
