"""Users' text, made safe to print."""


def printable(text: str | bytes) -> str:
    """Escape whatever a terminal would act on, and bytes that are not UTF-8."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
