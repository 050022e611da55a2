"""The `export` command."""

from a2c.actor import Actor
from a2c.errors import UsageError
from a2c.interrupts import StopRequest
from a2c.runs import checkpoint
from a2c.runs.atomic import write_atomically
from a2c.runs.folder import as_path, checkpoint_file
from a2c.terminal import tell
from a2c.tools.files import output_path, require


def main(stop: StopRequest, run: str, *, out: str) -> None:
    source = checkpoint_file(as_path(run))
    path = output_path(out, ".onnx", ".pt")
    if path.exists() and path.samefile(source):
        raise UsageError(f"writing over {source} would lose its training state. Change --out.")
    actor = Actor.load(source)
    content: bytes | memoryview
    if path.suffix.lower() == ".onnx":
        require("ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
        from a2c.tools.onnx_graph import to_checked_onnx

        content = to_checked_onnx(actor)
    else:
        content = checkpoint.encode(actor.config, actor.interface, actor.model.state_dict(), None)
    write_atomically(path, content)
    tell(f"Wrote {path}")
