"""Simulation of heads and of their low-field scans."""
