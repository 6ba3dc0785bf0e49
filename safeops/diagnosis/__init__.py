"""Facts in, cause and fix out. Private; imports neither torch nor transformers."""
