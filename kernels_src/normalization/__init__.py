"""Ops that scale each row by a statistic of that row."""
