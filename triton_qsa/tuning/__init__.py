"""Tuning on a device, and the tables and the journal that dispatch reads. docs/tuning.md is the manual."""
