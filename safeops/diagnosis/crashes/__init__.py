"""Reads the log of a crashed run, or a fault log, and explains it."""
