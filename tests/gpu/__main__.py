"""All that must be shown on a GPU: the tests, the same under compute-sanitizer, and the benchmark.

The first two run side by side, and the benchmark alone. It stops itself within eight minutes.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
SECONDS = 470
SANITIZED = ["test_fusion.py", "test_kernels.py", "test_graphs.py", "test_custom.py"]


def start(command, log, **variables):
    return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)


def outcome(name, process, log, deadline):
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.kill()
        status = "out of time"
    log.seek(0)
    print(f"## {name}: {status or 'passed'}\n\n{log.read()[-6000:]}", flush=True)
    return not status


def main():
    if not torch.cuda.is_available():
        sys.exit("this PyTorch sees no GPU; name another Python, as in make gpu PYTHON=...")
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    jobs = {"tests": ([*pytest, "-n", str(min(4, os.cpu_count())), HERE], {})}
    if has_sanitizer := bool(shutil.which("compute-sanitizer")):
        # With PyTorch's own allocator, a stray access would land in one of its large blocks.
        exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        checks = [("memcheck", file) for file in SANITIZED]
        checks += [(tool, "test_kernels.py") for tool in ("racecheck", "synccheck")]
        for tool, file in checks:
            # NVIDIA's bindings probe for functions that a driver may lack.
            options = f"--tool {tool} --error-exitcode 9 --report-api-errors no".split()
            ours = ["--kernel-name", "regex=^k[0-9]+"] * (tool != "memcheck")
            jobs[f"{tool} {file}"] = (
                ["compute-sanitizer", *options, *ours, *pytest, HERE / file],
                exact,
            )
    else:
        print("compute-sanitizer is not on the PATH, so nothing runs under it")
    began, logs = time.monotonic(), {x: tempfile.TemporaryFile("w+") for x in (*jobs, "benchmark")}  # noqa: SIM115
    running = {name: start(command, logs[name], **env) for name, (command, env) in jobs.items()}
    passed = [outcome(name, x, logs[name], began + SECONDS / 2) for name, x in running.items()]
    benchmark = start([sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:]], logs["benchmark"])
    passed.append(outcome("benchmark", benchmark, logs["benchmark"], began + SECONDS))
    sys.exit(not (all(passed) and has_sanitizer))


if __name__ == "__main__":
    main()
