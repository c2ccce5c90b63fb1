"""One module for each family of vision encoders: its prompt layout and its image processing."""
