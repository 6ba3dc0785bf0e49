"""Keeps users' text from acting on a terminal or a log."""


def printable(text: str) -> str:
    """Escape newlines, terminal codes and every other character that does not print."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
