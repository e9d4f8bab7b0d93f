"""The learner role: decoding, the DQN update, weight broadcast and the rate limiter."""
