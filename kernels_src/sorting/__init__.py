"""Sorting, selection and stream compaction."""
