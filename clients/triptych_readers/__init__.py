"""Reading text, CSV and JSON Lines files, for the bulk commands and for export alike."""
