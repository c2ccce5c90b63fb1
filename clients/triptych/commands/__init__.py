"""The command line's commands: arguments in, text out."""
