"""Exporting any text model that transformers loads, other than the families that we write out."""
