"""Running the consumer loops of several services as one process."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from flowsieve.kafka.consumer.loop import ConsumerLoop


class LoopGroup:
    """Runs each of `loops` in its own thread, so that none delays another's batches, commits or rebalances."""

    def __init__(self, loops: Sequence[ConsumerLoop]) -> None:
        self._loops = loops

    def stop(self) -> None:
        """Request the stop of every loop. That is safe in a signal handler and in another thread."""
        for loop in self._loops:
            loop.stop()

    def run(self, idle_timeout: float | None = None) -> None:
        """Run until `stop` is called, or until all loops are idle together. The first loop uses the calling thread.

        If a loop fails, the others commit and stop, and its exception is raised.

        Args:
            idle_timeout: As for `ConsumerLoop.run`.
        """
        first_loop, *other_loops = self._loops
        with ThreadPoolExecutor(len(self._loops), "consumer-loop") as executor:
            futures = [executor.submit(self._run_loop, loop, idle_timeout) for loop in other_loops]
            self._run_loop(first_loop, idle_timeout)
            for future in futures:
                future.result()

    def _run_loop(self, loop: ConsumerLoop, idle_timeout: float | None) -> None:
        try:
            loop.run(idle_timeout, can_exit=self._are_all_idle)
        except BaseException:
            self.stop()
            raise

    def _are_all_idle(self) -> bool:
        return all(loop.is_idle for loop in self._loops)
