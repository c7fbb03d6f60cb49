"""Base-128 integers, in which both criu's and gVisor's saved state is written."""


def encode(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + encode(number >> 7)


def decode(data: bytes, place: int = 0) -> tuple[int, int]:
    """Return the integer at `place`, and the place after it."""
    number = shift = 0
    while data[place] & 0x80:
        number, shift, place = number | (data[place] & 0x7F) << shift, shift + 7, place + 1
    return number | data[place] << shift, place + 1
