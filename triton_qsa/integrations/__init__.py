"""Adapters for other projects. Each imports its project only when it is used."""
