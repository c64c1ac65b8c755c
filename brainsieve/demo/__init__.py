"""Synthetic heads and archives, for trying brainsieve with no data at hand."""
