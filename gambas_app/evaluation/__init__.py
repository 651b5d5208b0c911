"""Image metrics, label metrics and group statistics."""
