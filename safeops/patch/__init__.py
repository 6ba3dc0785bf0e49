"""Applies the checks to torch and transformers, and undoes them."""
