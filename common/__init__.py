"""What the roles agree on: settings, the chunk format, returns, messages and Q-functions."""
