"""The operations that networks are written in."""
