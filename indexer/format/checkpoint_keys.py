"""The checkpoint key, which the nodes of a cluster share, and the encryption of checkpoints' records with it.

A key file has one key on each line, in base64. The first encrypts and all of them decrypt, so keys can be rotated.
"""

import base64
import contextlib
import os
import tempfile
from pathlib import Path

import msgspec
from blake3 import blake3
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec.structs import replace

from cache_tiers.errors import Denied, Error, NotFound, Unsupported
from indexer.format.checkpoints import CHECKPOINT, Checkpoint, Record, public_part
from indexer.format.encryption import KEY_SIZE, Cipher, new_key

_LONGEST_FILE = 1 << 16


class CheckpointKeys:
    def __init__(self, keys: list[bytes]) -> None:
        self._keys = {_derive(key, "name")[:4].hex(): key for key in keys}
        self._current = next(iter(self._keys))

    def id_of(self, checkpoint: Checkpoint) -> str:
        """A later checkpoint of the same launch on the same kind of machine gets the same ID, and so replaces this one.

        The hash is keyed, or a reader of the store could test guesses at the environment against it.
        """
        matched = msgspec.msgpack.encode((checkpoint.image, checkpoint.launch, checkpoint.machine), order="sorted")
        return blake3(matched, key=_derive(self._keys[self._current], "id", checkpoint.namespace)).hexdigest()[:12]

    def encrypt(self, checkpoint: Checkpoint) -> Record:
        record = replace(public_part(checkpoint), key_name=self._current)
        return replace(record, encrypted=self._cipher(record).encrypt(CHECKPOINT.encode(checkpoint), _context(record)))

    def decrypt(self, record: Record) -> Checkpoint:
        """An error's text is a clause about the checkpoint."""
        check_encrypted(record)
        if record.key_name not in self._keys:
            raise Denied(f"it is encrypted with another key ({record.key_name[:8]}, not {', '.join(self._keys)})")
        return CHECKPOINT.decode(self._cipher(record).decrypt(record.encrypted, _context(record)), "its record")

    def _cipher(self, record: Record) -> Cipher:
        return Cipher(_derive(self._keys[record.key_name], "record", record.namespace))


def check_encrypted(record: Record) -> None:
    if not record.encrypted:
        raise Unsupported("it is not encrypted: if an earlier release of yours made it, run `casfs checkpoint encrypt`")


def _derive(key: bytes, purpose: str, namespace: str = "") -> bytes:
    return HKDF(SHA256(), KEY_SIZE, salt=None, info=f"casfs checkpoint {purpose}\0{namespace}".encode()).derive(key)


def _context(record: Record) -> bytes:
    """Everything that the record says in the clear, so that it cannot be moved to another image, ID or namespace."""
    fields = (record.id, record.image, record.namespace, record.files, record.volumes, record.name, record.created)
    return msgspec.msgpack.encode(("checkpoint", *fields, record.architecture, record.size))


def read_keys(path: Path) -> CheckpointKeys:
    if not os.path.exists(path) and _parse(path.name):
        raise Error("the checkpoint key's setting holds a key: give it the path of a file with that key")
    try:
        with path.open("rb") as file:
            data = file.read(_LONGEST_FILE)
    except FileNotFoundError:
        raise NotFound(
            f"this node has no checkpoint key in {path}: copy the file here, or set CASFS_CHECKPOINT_KEY"
        ) from None
    except OSError as error:
        raise Denied(f"the checkpoint key {path} cannot be read: {error.strerror}") from error
    keys = []
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    for number, line in enumerate(map(str.strip, data.decode(encoding, errors="replace").splitlines()), 1):
        if line and not line.startswith("#"):
            if not (key := _parse(line)):
                raise Error(f"line {number} of {path} is no checkpoint key: make one with `openssl rand -base64 32`")
            keys.append(key)
    if not keys:
        raise Error(f"{path} holds no checkpoint key: make one with `openssl rand -base64 32`")
    return CheckpointKeys(keys)


def _parse(line: str) -> bytes | None:
    try:
        key = base64.b64decode(line, validate=True)
    except ValueError:
        return None
    return key if len(key) == KEY_SIZE else None


def create_key_file(path: Path) -> bool:
    """Return False if it exists. Of several processes that race, one wins, and none sees half a file."""
    if path.exists():
        return False
    with tempfile.NamedTemporaryFile(dir=path.parent) as staged, contextlib.suppress(FileExistsError):
        staged.write(base64.b64encode(new_key()) + b"\n")
        staged.flush()
        os.fsync(staged.fileno())
        os.link(staged.name, path)
        return True
    return False
