"""Command lines: arguments, progress and exit codes."""
