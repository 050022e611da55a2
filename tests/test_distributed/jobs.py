"""What the tests' ranks run."""

import io
import os
import pickle
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

from a2c.distributed.communicator import RankInfo
from a2c.distributed.shard import join_process_group


def as_rank(variables, job):
    os.environ |= {name: str(value) for name, value in variables.items()}
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        value = pickle.loads(job)()
    return SimpleNamespace(value=value, out=out.getvalue(), err=err.getvalue())


def rank():
    return int(os.environ["RANK"])


def in_process_group():
    return join_process_group(RankInfo.from_environment(), lambda: False)


_kept = []


def keep(thing):
    _kept.append(thing)
