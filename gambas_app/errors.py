"""User-correctable errors. Each message names the file, the cause and the remedy.

The docstrings of `GambasError`'s subclasses are the exit-code descriptions in
containers/boutiques.json. Run scripts/write_descriptor.py after changing one.
"""


class GambasError(Exception):
    """Base class of errors printed without a traceback. `exit_code` follows the BIDS Apps draft."""

    exit_code = 1


class InvalidStudyError(GambasError):
    """The input is not a BIDS dataset."""

    exit_code = 16


class NothingToDoError(GambasError):
    """No scan matched."""

    exit_code = 18


class UsageError(GambasError):
    """The arguments are wrong."""

    exit_code = 64


class DataError(GambasError):
    """A file is bad, or a scan failed."""

    exit_code = 65


class WriteError(GambasError):
    """An output cannot be written."""

    exit_code = 73


class InterruptedRunError(GambasError):
    """The run was stopped. The same command resumes."""

    exit_code = 143  # as after SIGTERM


class FlagWarning(UserWarning):
    """A result was produced, but has a quality-control flag and needs review."""
