"""The bundled data files, and the published files that `gambas-tools fetch` downloads."""
