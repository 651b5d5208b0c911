"""BIDS input and output: scan index, ages, reference pairing, derivatives and provenance."""
