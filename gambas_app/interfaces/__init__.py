"""Nipype interfaces: one for each processing step, and the sinks that write derivatives.

An interface imports its step only when it runs, so the scheduler loads neither torch nor ANTs.
"""

import os

# Nipype otherwise asks a server for its latest version when it is imported.
os.environ["NIPYPE_NO_ET"] = os.environ["NO_ET"] = "1"
