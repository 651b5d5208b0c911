"""Optimised replacements for the reference modules, each tested against its reference."""
