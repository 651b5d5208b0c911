"""Generator inference on whole volumes."""
