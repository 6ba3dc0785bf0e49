"""Finds the rows of a dataset that would fault, without running the model. Private, but for `safeops.scan`."""
