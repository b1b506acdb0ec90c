"""Runs tasks in forked processes, so that one that dies or hangs costs only its own result."""

import collections
import multiprocessing
import os
import time
from multiprocessing.connection import wait

TASKS_PER_WORKER = 250  # compiled libraries and Dynamo's caches pile up


def cpu_seconds():
    """Those of this process and of the compilers that it has run."""
    return sum(os.times()[:4])


class Worker:
    def __init__(self, function):
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self.serve, args=(function, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.given = 0

    def serve(self, function, pipe):
        self.pipe.close()
        while True:
            task, before = pipe.recv(), cpu_seconds()
            pipe.send((function(task), cpu_seconds() - before))

    def give(self, task):
        self.task, self.started = task, time.monotonic()
        self.given += 1
        self.pipe.send(task)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def result(self):
        """The result and the CPU seconds of a task that has ended, or whose time has."""
        if not self.pipe.poll():
            self.stop()
            return ChildProcessError("it hung"), 0
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            self.stop()
            return ChildProcessError(f"the process ended with status {self.process.exitcode}"), 0


def run_all(function, tasks, jobs, timeout):
    """Yields each task as it ends, its result or a `ChildProcessError`, and its CPU seconds."""
    waiting, idle, busy = collections.deque(tasks), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else Worker(function))
                busy[-1].give(waiting.popleft())
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                if worker.pipe not in ready and time.monotonic() < worker.started + timeout:
                    continue
                result, seconds = worker.result()
                busy.remove(worker)
                if worker.process.is_alive() and worker.given < TASKS_PER_WORKER:
                    idle.append(worker)
                else:
                    worker.stop()
                yield worker.task, result, seconds
    finally:
        for worker in idle + busy:
            worker.stop()
