"""Image I/O, geometry, intensity normalisation, quality metrics and registration primitives."""
