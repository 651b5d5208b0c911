"""Nipype workflows, and the analysis levels that run them."""

import gambas_app.interfaces  # noqa: F401  (turns Nipype's version check off)
