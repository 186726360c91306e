"""Ops that fold axes: totals, extremes, running totals and statistics."""
