"""The commands and the live view."""
