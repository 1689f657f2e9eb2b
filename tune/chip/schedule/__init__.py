"""The stand-in's input from the scheduled IR. `translate` turns it into Python, and `core` has its operations."""
