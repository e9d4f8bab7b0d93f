"""The supervisor and its two transports, Ray and in-process."""
