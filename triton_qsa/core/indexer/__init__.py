"""The indexer: its description, arguments, configuration and reference."""
