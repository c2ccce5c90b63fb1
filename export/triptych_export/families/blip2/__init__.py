"""BLIP-2: the published checkpoints for captions and for matching, and bridges trained here."""
