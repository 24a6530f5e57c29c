"""Running a fixed list of requests through all slots of an LLM."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from flowsieve.common import FlowsieveError
from flowsieve.llm.base import Llm, LlmError

log = logging.getLogger(__name__)

_MAX_CONSECUTIVE_FAILURES = 5

_Request = TypeVar("_Request")
_Result = TypeVar("_Result")


def call_concurrently(
    llm: Llm, process_request: Callable[[_Request], _Result], requests: Iterable[_Request]
) -> Iterator[tuple[_Request, _Result | None]]:
    """Yield each request with its result as it completes, or with None if it raised LlmError, which is logged.

    Args:
        llm: Its `concurrency_limit` bounds the requests in progress.
        process_request: Calls `llm`, in a worker thread.
        requests: They start in this order. After a failure, none starts until its `retry_after` has passed.

    Raises:
        FlowsieveError: Several consecutive calls failed. Those that were in progress together count as one.
    """
    waiting_requests = deque(requests)
    running_requests: dict[Future[_Result], _Request] = {}
    futures_at_last_failure: set[Future[_Result]] = set()
    failure_count = 0
    resume_time = 0.0
    executor = ThreadPoolExecutor(llm.slot_count, thread_name_prefix="llm")
    try:
        while waiting_requests or running_requests:
            if not running_requests:
                time.sleep(max(0.0, resume_time - time.monotonic()))
                resume_time = 0.0
            is_backing_off = time.monotonic() < resume_time
            while waiting_requests and not is_backing_off and len(running_requests) < llm.concurrency_limit:
                request = waiting_requests.popleft()
                running_requests[executor.submit(process_request, request)] = request
            for future in wait(running_requests, return_when=FIRST_COMPLETED).done:
                request = running_requests.pop(future)
                result = None
                try:
                    result = future.result()
                    failure_count = 0
                except LlmError as error:
                    log.warning("%s", error)
                    resume_time = max(resume_time, time.monotonic() + error.retry_after)
                    if future not in futures_at_last_failure:
                        futures_at_last_failure = set(running_requests)
                        failure_count += 1
                    if failure_count == _MAX_CONSECUTIVE_FAILURES:
                        raise FlowsieveError(f"Stopped after the LLM failed {failure_count} times in a row") from error
                yield request, result
    finally:
        executor.shutdown(wait=False)  # closing `llm` ends the calls in progress
