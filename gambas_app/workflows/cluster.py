"""Nipype's cluster plugins: their arguments, and the resources that each Slurm job requests."""

import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from nipype.pipeline import plugins
from nipype.pipeline.engine import Node
from nipype.pipeline.plugins.base import SGELikeBatchManagerBase

from gambas_app.errors import UsageError

# An NFS client caches a directory's listing for up to 60 s, so a result file can appear that late.
_RESULT_TIMEOUT_SECONDS = 90
_RESULT_TIMEOUT_KEY = "job_finished_timeout"
# By the option that we pass: the sbatch options and variables that request the same resource.
_USER_REQUEST_PATTERNS = {
    "--cpus-per-task": r"-c|--cpus-per-(task|gpu)\b|SBATCH_CPUS_PER_GPU",
    "--mem": r"--mem(-per-[cg]pu)?([=\s]|$)|SBATCH_MEM_PER_",
    "--gpus": r"-G|--gpus|--gres[=\s]\S*gpu|SBATCH_GPUS|SBATCH_GRES=\S*gpu",
}


class SlurmPlugin(plugins.SLURMPlugin):
    """Requests each node's cores, memory and GPU, except those that the user requests."""

    def _submit_batchtask(self, scriptfile: str, node: Node) -> int:
        requests = {"--cpus-per-task": node.n_procs, "--mem": f"{math.ceil(node.mem_gb) + 1}G"}
        if getattr(node.inputs, "devices", None) == ["cuda"]:
            requests["--gpus"] = 1
        # Our options would override all three sources, or conflict with them.
        user_requests = " ".join(
            [
                self._sbatch_args or "",
                *re.findall(r"^#SBATCH([^#\n]*)", self._template, re.MULTILINE),
                *(
                    f"{name}={os.environ[name]}"
                    for name in os.environ
                    if name.startswith("SBATCH_")
                ),
            ]
        )
        options = (
            f"{option}={value}"
            for option, value in requests.items()
            if not re.search(rf"(^|\s)({_USER_REQUEST_PATTERNS[option]})", user_requests)
        )
        node.plugin_args = {"sbatch_args": " ".join(options)}
        return super()._submit_batchtask(scriptfile, node)


def get_plugin_class(name: str) -> type[SGELikeBatchManagerBase]:
    """Return the cluster plugin called `name`, or raise `UsageError`."""
    plugin_class = SlurmPlugin if name == "SLURM" else getattr(plugins, f"{name}Plugin", object)
    # The others return before the work is done, or need a service of their own.
    if not issubclass(plugin_class, SGELikeBatchManagerBase):
        raise UsageError(f"--plugin {name}: use MultiProc, SLURM, SGE, PBS, LSF, OAR or Condor.")
    return plugin_class


def check_work_directory(directory: Path) -> None:
    """Raise `UsageError` if a cluster plugin cannot submit jobs from `directory`."""
    if shlex.quote(str(directory)) != str(directory):
        raise UsageError(
            f"{directory.parent}: Nipype passes this path to a shell unquoted. "
            "Give a --work-dir without spaces or special characters, which all nodes can see."
        )


def get_result_timeout(plugin_args: dict[str, Any], path: Path | None) -> float:
    """Return the seconds to wait for a finished job's result. `plugin_args` were read from `path`."""
    timeout = plugin_args.get(_RESULT_TIMEOUT_KEY, _RESULT_TIMEOUT_SECONDS)
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise UsageError(
            f"{path}: {_RESULT_TIMEOUT_KEY} is {timeout!r}. Give a number of seconds above 0."
        )
    return timeout
