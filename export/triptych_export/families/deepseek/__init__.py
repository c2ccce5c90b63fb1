"""DeepSeek-OCR-2, in its makers' layout or in transformers' own."""
