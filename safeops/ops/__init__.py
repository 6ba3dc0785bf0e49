"""The checked ops."""
