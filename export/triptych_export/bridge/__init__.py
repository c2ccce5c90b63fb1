"""Training the Q-Former and projection that join a vision encoder to a language model."""
