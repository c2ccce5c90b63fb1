"""One language model on several processes. The stage leads them, and holds no weights itself."""
