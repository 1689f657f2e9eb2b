"""Tools that need no device. They are not part of the installed package."""
