"""The way from a launch to its record, and from the record to an exception."""
