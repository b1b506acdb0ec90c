"""Runs tasks in forked processes, so that one that dies or hangs loses only itself."""

import multiprocessing
import time
from multiprocessing.connection import wait


class LostError(Exception):
    """A task's process died, or ran out of time."""


class _Worker:
    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(function, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def begin(self, task, patience):
        self.task, self.deadline = task, time.monotonic() + patience
        self.pipe.send(task)

    def answer(self):
        """Call it once the pipe is ready or the deadline has passed."""
        if not self.pipe.poll():
            return LostError("it did not finish in time")
        try:
            return self.pipe.recv()
        except EOFError:
            self._process.join()
            return LostError(f"its process ended with status {self._process.exitcode}")

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(function, pipe):
    while True:
        pipe.send(function(pipe.recv()))


def in_workers(function, tasks, jobs, patience):
    """Yields each task with its answer or a `LostError`, as they finish."""
    pending, idle, busy = list(reversed(tasks)), [], []
    try:
        while pending or busy:
            while pending and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(function))
                busy[-1].begin(pending.pop(), patience)
            ready = wait([x.pipe for x in busy], min(x.deadline for x in busy) - time.monotonic())
            for worker in [x for x in busy if x.pipe in ready or x.deadline <= time.monotonic()]:
                answer = worker.answer()
                busy.remove(worker)
                if isinstance(answer, LostError):
                    worker.stop()
                else:
                    idle.append(worker)
                yield worker.task, answer
    finally:
        for worker in (*idle, *busy):
            worker.stop()
