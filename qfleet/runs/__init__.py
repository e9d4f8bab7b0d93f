"""The run folder: settings, metrics and weights."""
