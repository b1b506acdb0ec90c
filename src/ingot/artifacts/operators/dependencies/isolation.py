"""Runs probes in a forked process, since PyTorch's C++ can crash on invented arguments."""

import faulthandler
import gc
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeAlias

from ingot.errors import ToolchainError

Work: TypeAlias = Callable[[Any, Callable[[str], bool]], Any]
"""Answers a request. Before each risky step it asks whether it may take it, by the step's name."""

_MOST_CRASHES = 8
_PATIENCE = 60
"""In seconds, for one step. A step that hangs counts as one that crashed."""


class Isolated:
    """The process starts with the first request, and lasts so that PyTorch's caches stay warm."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._child: tuple[int, Connection] | None = None

    def answer(self, request: Any) -> Any:
        """It is tried again without each step that crashed. None if too many do."""
        fatal: list[str] = []
        while len(fatal) < _MOST_CRASHES:
            _, pipe = self._child = self._child or self._start()
            step = ""
            try:
                pipe.send((request, fatal))
                while pipe.poll(_PATIENCE):
                    match pipe.recv():
                        case "answer", answer:
                            return answer
                        case "fault", report:
                            raise RuntimeError(f"the probe of {request} failed:\n{report}")
                        case "step", name:
                            step = name
            except (EOFError, OSError):
                pass
            fatal.append(step)
            self.close()
        return None

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            pipe.close()
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)

    def _start(self) -> tuple[int, Connection]:
        if not hasattr(os, "fork"):
            raise ToolchainError(
                "what an operator needs cannot be derived on this system, which has no fork; "
                "build with --all, or on Linux with --target"
            )
        near, far = Pipe()
        if not (process := os.fork()):
            near.close()
            self._serve(far)
        far.close()
        return process, near

    def _serve(self, pipe: Connection) -> NoReturn:
        def may_try(step: str) -> bool:
            pipe.send(("step", step))
            return step not in fatal

        import resource  # Windows has none.

        try:
            # A crash here is nobody's concern, and neither are the warnings that C++ prints.
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            gc.freeze()
            while True:
                request, fatal = pipe.recv()
                pipe.send(("answer", self._work(request, may_try)))
        except Exception:
            pipe.send(("fault", traceback.format_exc()))
        finally:
            os._exit(0)
