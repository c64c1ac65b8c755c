"""Reads a registry's table of diagnoses, and maps each to a label. Imports no imaging library."""
