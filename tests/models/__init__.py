"""A package, so that the server which its tests share stops when they are over."""
