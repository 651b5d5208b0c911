"""Brain segmentation and volumetry with SynthSeg, FreeSurfer or the bundled atlas."""
