"""A Parquet file of embeddings: building it, keeping it up to date, and searching it."""
