"""What an output directory holds, and which of it is still current."""
