"""One module or package for each kind of SOURCE. `registry.py` lists them."""
