"""What every layer shares: the description of each op, and the facts about this machine."""

__version__ = "0.1.0"
