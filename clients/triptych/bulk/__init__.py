"""Many items through a server: reading rows, asking in order, and writing results resumably."""
