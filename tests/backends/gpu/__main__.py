"""All that must be shown on a GPU: the tests, the same under compute-sanitizer, and the benchmark.

The first two run side by side, and the benchmark alone. It stops itself within eight minutes.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

HERE, LOGS = Path(__file__).parent, Path("build/gpu")
SECONDS = 470
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
SANITIZED = {
    "memcheck": [
        "fusion.py -k edge",
        "fusion.py -k not edge",
        "kernels.py",
        "graphs.py",
        "custom.py",
    ],
    "racecheck": ["kernels.py -k share_work"],
    "synccheck": ["kernels.py -k share_work"],
}


class Job:
    def __init__(self, name, command, **variables):
        self.name, self.log = name, LOGS / f"{'-'.join(name.split())}.txt"
        variables["INGOT_CACHE_DIR"] = str(LOGS.absolute() / "cache")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | variables, start_new_session=True
            )

    def passes(self, deadline, lines=8):
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            status = "out of time"
        last = self.log.read_text(errors="replace").splitlines()[-lines:]
        print(
            f"## {self.name}: {status or 'passed'}", *(x[:160] for x in last), sep="\n", flush=True
        )
        return not status


def sanitized(tool, tests):
    file, *chosen = tests.split(maxsplit=2)
    # NVIDIA's bindings probe for functions that a driver may lack.
    options = f"--tool {tool} --error-exitcode 9 --report-api-errors no".split()
    options += ["--kernel-name", "regex=^k[0-9]+"] * (tool != "memcheck")
    command = ["compute-sanitizer", *options, *PYTEST, HERE / f"test_{file}", *chosen]
    # With PyTorch's own allocator, a stray access would land in one of its large blocks.
    return Job(f"{tool} {tests}", command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def main():
    began = time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("this PyTorch sees no GPU; name another Python, as in make gpu PYTHON=...")
    LOGS.mkdir(parents=True, exist_ok=True)
    jobs = [Job("tests", [*PYTEST, "-n", str(min(4, os.cpu_count())), HERE])]
    if has_sanitizer := bool(shutil.which("compute-sanitizer")):
        jobs += [sanitized(tool, tests) for tool, listed in SANITIZED.items() for tests in listed]
    else:
        print("compute-sanitizer is not on the PATH, so nothing runs under it")
    passed = [job.passes(began + SECONDS / 2) for job in jobs]
    benchmark = Job("benchmark", [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:]])
    passed.append(benchmark.passes(began + SECONDS, lines=60))
    sys.exit(not (all(passed) and has_sanitizer))


if __name__ == "__main__":
    main()
