"""The attention op: its description, arguments, configuration and reference."""
