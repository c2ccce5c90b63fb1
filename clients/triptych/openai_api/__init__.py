"""An OpenAI-compatible API in front of Triton. It translates, and has no model logic."""
