from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

import cloudpickle
import pytest
from torch.distributed import TCPStore

from tests.platforms import NEEDS_RANKS, WINDOWS
from tests.test_distributed.jobs import as_rank

MOST_RANKS = 3


@pytest.fixture(scope="session")
def on_ranks():
    """Runs a function on real ranks, and returns what each returned and printed.

    The processes and the store are kept from test to test, as torchrun keeps its store.
    """
    if WINDOWS:
        pytest.skip(NEEDS_RANKS.kwargs["reason"])
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True}
    with ExitStack() as exit_stack:
        pools = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(MOST_RANKS)]

        def run(job, size=2):
            places = [shared | {"RANK": rank, "WORLD_SIZE": size} for rank in range(size)]
            jobs = zip(pools, places, strict=False)
            futures = [pool.submit(as_rank, place, cloudpickle.dumps(job)) for pool, place in jobs]
            return [future.result(timeout=120) for future in futures]

        for pool in pools:
            exit_stack.callback(pool.shutdown)
            exit_stack.callback(lambda pool=pool: [p.kill() for p in pool._processes.values()])
        yield run
