"""Draw the Nipype graph of one paired scan as workflows/participant.svg. It needs Graphviz."""

import re
import subprocess
import tempfile
from pathlib import Path

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.config import RunConfig, Selection
from gambas_app.simulation.study import write_study
from gambas_app.workflows.participant import ParticipantRun
from gambas_app.workflows.scan import ComputeOptions, init_scan_wf

with tempfile.TemporaryDirectory() as directory:
    write_study(Path(directory, "bids"), [load_atlas_label_map()], [0])
    (job,) = ParticipantRun(
        RunConfig(Selection(Path(directory, "bids")), Path(directory, "out"))
    ).jobs
    workflow = init_scan_wf(job, ComputeOptions()).workflow
    dot_path = workflow.write_graph(f"{directory}/graph.dot", graph2use="exec", format="dot")
    # Nipype appends each interface's module to its label.
    graph = re.sub(r' \([^"]*\)"', '"', Path(dot_path).read_text())
    svg_path = Path(__file__).parents[1] / "workflows/participant.svg"
    subprocess.run(
        ["dot", "-Tsvg", "-Nshape=box", "-o", svg_path], input=graph, text=True, check=True
    )
