"""The search on a device for the fastest correct backend and configuration. docs/tuning.md is the manual."""
