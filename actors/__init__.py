"""The actor role: environments, exploration, play into chunks, and evaluation."""
