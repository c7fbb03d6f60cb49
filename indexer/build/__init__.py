"""From layers' entries to an image's index and EROFS image. No I/O happens here."""
