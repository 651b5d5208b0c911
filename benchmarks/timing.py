"""Wall time and peak memory of a command, including its child processes."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

GAMBAS_BIDS, GAMBAS_TOOLS = (
    Path(sys.executable).with_name(f"gambas-{suffix}") for suffix in ("bids", "tools")
)


def measure_command(*arguments, program=GAMBAS_BIDS, allowed=(0,), environment=None):
    """Run `program` with `arguments` in `environment`, and return its wall seconds and peak GiB.

    Memory is the process tree's total PSS, which counts shared pages once. An exit code outside
    `allowed` aborts the benchmark.
    """
    start_time, peak_bytes = time.perf_counter(), 0
    redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([program, *map(str, arguments)], env=environment, **redirects)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            process_tree = (process, *process.children(recursive=True))
            peak_bytes = max(
                peak_bytes, sum(member.memory_full_info().pss for member in process_tree)
            )
        with suppress(psutil.TimeoutExpired):
            process.wait(0.25)
    if process.returncode not in allowed:
        sys.exit(
            f"{program} {arguments} exited with code {process.returncode}, expected one of {allowed}"
        )
    return time.perf_counter() - start_time, peak_bytes / 2**30
