import os
import time

import pytest

from long_context_retrieval.worker import MEMORY_BYTES, Worker, WorkerStopped


def test_one_child_serves_every_call_and_ends_with_the_worker():
    with Worker(30) as worker:
        pid = worker.call(os.getpid)
        assert pid == worker.call(os.getpid) != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(
    ("call", "reason"), [((os._exit, 1), "crashed"), ((time.sleep, 30), "took longer than 0.3 s")]
)
def test_a_child_that_stops_is_reported_and_replaced(call, reason):
    with Worker(0.3) as worker:
        with pytest.raises(WorkerStopped, match=reason):
            worker.call(*call)
        assert worker.call(abs, -1) == 1


def test_the_childs_memory_is_limited():
    with Worker(30) as worker, pytest.raises(MemoryError):
        worker.call(bytearray, MEMORY_BYTES)
