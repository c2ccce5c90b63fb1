"""Running graphs and owning the KV cache. `loading` picks the implementation."""
