"""The modules that the fork server imports once, so that each new worker starts at once."""

import nitransforms.io.itk  # noqa: F401

import gambas_app.derivatives.summary
import gambas_app.processing.coregister
import gambas_app.processing.enhance
import gambas_app.processing.metrics
import gambas_app.reports.participant
import gambas_app.workflows.runner
import gambas_app.workflows.scan  # noqa: F401
