"""The replay role: shards of compressed chunks, and the clients that make them one buffer."""
