"""Continuous batching: one loop that advances prompts, decoding and pooling requests alike."""
