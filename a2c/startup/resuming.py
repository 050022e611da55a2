"""Continues a run from its checkpoint, in its own folder or in a new one."""

from collections.abc import Callable

from a2c.metrics.episodes import saved_mean_score
from a2c.runs import checkpoint
from a2c.runs.atomic import duplicate, writing
from a2c.runs.checkpoint import Checkpoint, reading
from a2c.runs.folder import RunFolder, copy_log
from a2c.runs.torch_file import to_cpu
from a2c.settings.config import Config
from a2c.trainer import Trainer


def adopt_checkpoint(source: Checkpoint, folder: RunFolder, config: Config) -> None:
    """Makes `source` the folder's latest.pt, so that a kill from here on loses nothing.

    A run that goes on in a new folder takes along its logs, and the candidates for its agent.
    """
    if source.path.resolve() == folder.latest.resolve():
        return
    folder.set_aside(folder.latest)
    origin = RunFolder.holding(source.path)
    is_branch = origin is None or origin.path.resolve() != folder.path.resolve()
    if (previous := checkpoint.read_if_intact(folder.previous)) and previous.update > source.update:
        folder.keep_copy(folder.previous, previous.update)
    # In its own folder it keeps its settings, in case this launch's turn out not to work.
    settings = config if is_branch else Config(**source.settings)
    with writing(folder.latest):
        folder.latest.parent.mkdir(exist_ok=True)
    if is_branch and origin:
        for old, new in ((origin.best, folder.best), (origin.agent, folder.agent)):
            saved = checkpoint.read_if_intact(old)
            if saved and saved.update <= source.update and not new.exists():
                duplicate(old.resolve(), new)
    checkpoint.write(
        folder.latest, settings, source.spaces, source.model, source.wrapper_state, source.training
    )
    if is_branch:
        for old, new in zip(origin.logs if origin else (), folder.logs, strict=False):
            if old.exists():
                copy_log(old, new)
        folder.write_config(config)


def resume(source: Checkpoint, trainer: Trainer, should_stop: Callable[[], bool]) -> None:
    """Continues the games, the logs and best.pt of `source`, whose state `trainer` has loaded."""
    with reading(source.path):
        trainer.resume(source.training or {})
    comm, checkpointer = trainer.shard.comm, trainer.checkpointer
    with comm.sharing_errors():
        best = checkpointer.take_over_best() if checkpointer else None
    if comm.any(best is not None):
        _rescore(best, trainer, should_stop)


def _rescore(best: Checkpoint | None, trainer: Trainer, should_stop: Callable[[], bool]) -> None:
    """Scores the old best.pt by this launch's measure. Only rank 0 has it, and plays."""
    evaluator = trainer.evaluator if trainer.evaluates_at_intervals else None
    if evaluator is None:
        score = saved_mean_score((best.training or {})["scoreboard"]) if best else None
    else:
        model, wrapper_state = trainer.algorithm.model, evaluator.policy.wrapper_state
        latest_weights, latest_layers = to_cpu(model.state_dict()), wrapper_state.layers
        if best:
            wrapper_state.layers = best.wrapper_state.layers
            with reading(best.path):
                model.load_state_dict(best.model)
        result = evaluator.play(should_stop)
        model.load_state_dict(latest_weights)
        wrapper_state.layers = latest_layers
        score = result.mean if result else None
        if result is None:
            return
    if best and trainer.checkpointer:
        trainer.checkpointer.rescore_best(best, score)
        if score is not None:
            measure = "evaluation" if evaluator else "training's mean score"
            trainer.shard.comm.log_info(f"By {measure}, best.pt has {score:.4g} to beat.")
