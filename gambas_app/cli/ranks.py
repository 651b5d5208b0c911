"""`train --ranks`: start `torchrun` from this installation, which may be inside a container."""

import sys
from collections.abc import Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from gambas_app.errors import GambasError, InterruptedRunError

_SHUTDOWN_TIMEOUT_SECONDS = 90  # for the ranks to save a checkpoint after SIGTERM


def launch_ranks(rank_count: int, argv: Sequence[str]) -> int:
    """Run `gambas-bids` with `argv` in `rank_count` processes, and return the exit status."""
    launcher_arguments = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={rank_count}",
        f"--shutdown-timeout={_SHUTDOWN_TIMEOUT_SECONDS}",
        "--no-python",
        "--",  # or torchrun would parse our options as abbreviations of its own
    ]
    command = [sys.executable, "-P", "-m", "gambas_app.cli.bids", *argv]
    try:
        torchrun.run(torchrun.parse_args([*launcher_arguments, *command]))
    except SignalException as error:
        raise InterruptedRunError(
            f"Stopped by {error.sigval.name}. The same command resumes."
        ) from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise GambasError(
                f"Rank {rank} was killed by {failure.signal_name()}, most likely for lack of "
                "memory. Run the same command again with fewer --ranks, or with more memory."
            ) from error
        return failure.exitcode  # the rank has printed its own message
    return 0
