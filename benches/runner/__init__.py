"""The command: chooses rows, plays their rounds and reports."""
