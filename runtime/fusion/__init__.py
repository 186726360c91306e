"""Ops that are made from scalar functions: elementwise, reductions and scans."""
