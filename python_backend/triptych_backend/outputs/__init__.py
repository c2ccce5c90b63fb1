"""From the engine's results to responses, and sending them."""
