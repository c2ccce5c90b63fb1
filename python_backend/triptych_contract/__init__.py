"""Every tensor, stage, setting and stored format, declared once."""
