"""CPU and memory limits of this job, from its scheduler and cgroup allocation."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CORE_COUNT_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",  # Grid Engine
    "NCPUS",  # PBS Professional and OpenPBS
    "PBS_NUM_PPN",  # Torque
    "LSB_DJOB_NUMPROC",  # LSF
)
_MAX_DEFAULT_THREADS = 16
_DEFAULT_CLUSTER_THREADS = 2


@dataclass(frozen=True)
class Resources:
    """Resource options of a run. `nprocs` and `memory_gb` default to the job's allocation."""

    nprocs: int | None = None
    omp_nthreads: int | None = None
    memory_gb: float | None = None
    work_dir: Path | None = None
    plugin: str = "MultiProc"
    plugin_args: Path | None = None

    @property
    def is_local(self) -> bool:
        """Whether nodes run on this machine instead of through a cluster plugin."""
        return self.plugin == "MultiProc"

    @property
    def core_count(self) -> int:
        """The core limit: `nprocs`, or else the allocated count."""
        return self.nprocs or get_allocated_cores()

    @property
    def memory_limit_gb(self) -> float:
        """The memory limit in GiB: `memory_gb`, or else 90 % of the allocation."""
        return self.memory_gb or 0.9 * get_allocated_memory_gb()

    def get_thread_count(self, scan_count: int, scan_memory_gb: float) -> int:
        """Return the threads per scan for `scan_count` scans that each need `scan_memory_gb`.

        Concurrent scans use cores most efficiently, so threads only fill the remaining cores.
        """
        if not self.is_local:  # local limits do not apply to cluster nodes
            return self.omp_nthreads or _DEFAULT_CLUSTER_THREADS
        concurrency = max(min(scan_count, int(self.memory_limit_gb // scan_memory_gb)), 1)
        cores_per_scan = min(max(self.core_count // concurrency, 1), _MAX_DEFAULT_THREADS)
        return min(self.omp_nthreads or cores_per_scan, self.core_count)


def get_allocated_cores() -> int:
    """Return the minimum core count allowed by CPU affinity, the scheduler and cgroups."""
    limits = [os.process_cpu_count() or 1]
    limits += _read_environment_limits(*_CORE_COUNT_VARIABLES)
    version_1_quotas = _read_cgroup_values("cpu.cfs_quota_us", "cpu.cfs_period_us")
    for text in (*version_1_quotas, *_read_cgroup_values("cpu.max")):
        quota, period = text.split()  # an unlimited quota is "-1" or "max"
        limits += [math.ceil(int(quota) / int(period))] if quota.isdigit() else []
    return min(limits)


def get_allocated_memory_gb() -> float:
    """Return the minimum of physical memory and the Slurm and cgroup limits, in GiB."""
    limits = [psutil.virtual_memory().total]
    limits += [2**20 * megabytes for megabytes in _read_environment_limits("SLURM_MEM_PER_NODE")]
    limits += [
        2**20 * megabytes * get_allocated_cores()
        for megabytes in _read_environment_limits("SLURM_MEM_PER_CPU")
    ]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [int(text) for text in _read_cgroup_values(name) if text.isdigit()]
    return min(limits) / 2**30


def _read_environment_limits(*names: str) -> list[int]:
    values = (os.environ.get(name, "") for name in names)
    return [int(value) for value in values if value.isdigit() and int(value)]


def _read_cgroup_values(*filenames: str) -> list[str]:
    """Return the space-joined contents of `filenames` in each cgroup that has them all.

    The cgroups are this process's and all their ancestors.
    """
    directories = set()
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 1 mounts "cpu,cpuacct" in either order, with a link for each controller.
        directories |= {
            _CGROUP_ROOT / controller / ancestor.relative_to("/")
            for controller in (controllers, *controllers.split(","))
            for ancestor in (Path(group), *Path(group).parents)
        }
    return [
        " ".join((directory / filename).read_text().strip() for filename in filenames)
        for directory in directories
        if all(os.access(directory / filename, os.R_OK) for filename in filenames)
    ]
