"""`gambas-tools import`: DICOM and Flywheel exports to a pseudonymised BIDS dataset."""
