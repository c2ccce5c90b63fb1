"""`triptych bench`."""
