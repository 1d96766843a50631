"""Versioned files of plain tensors."""

import glob
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

# Version 2 only adds entries: a result's `derived`, a checkpoint's `fingerprint` and a state's `drops_nan`.
FORMAT_VERSION = 2


def stamp(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"format": f"torchmc {kind}", "version": FORMAT_VERSION, "content": content}


def unstamp(kind: str, stamped: Any, source: str) -> dict[str, Any]:
    if not isinstance(stamped, dict) or stamped.get("format") != f"torchmc {kind}":
        raise ValueError(f"{source} is not a torchmc {kind}.")
    if stamped["version"] > FORMAT_VERSION:
        raise ValueError(f"{source} has format version {stamped['version']}; upgrade torchmc to read it.")
    return stamped["content"]


def write(path: str | os.PathLike[str], kind: str, content: dict[str, Any]) -> None:
    """A crash leaves either the old file or the new one."""
    target = Path(path).expanduser().resolve()  # A link must stay a link.
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not an ordinary file, and will not be replaced.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")
    checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            torch.save(stamp(kind, content), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        torch.serialization.set_crc32_options(checksums)
        partial.unlink(missing_ok=True)


def discard_partial(target: Path) -> None:
    """Remove what a process left behind if it was killed while writing `target`."""
    target = target.resolve()
    for partial in target.parent.glob(f"{glob.escape(target.name)}.{'?' * 8}.partial"):
        partial.unlink(missing_ok=True)


def _require_intact(file: BinaryIO) -> None:
    """`torch.load` checks no checksum. A process that has switched them off writes zeros in their place."""
    with zipfile.ZipFile(file) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    file.seek(0)


def read(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
    """Onto the host, wherever it was saved."""
    with Path(path).expanduser().open("rb") as file:
        try:
            _require_intact(file)
            stamped = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as cause:
            raise ValueError(f"{path} is truncated, damaged or not a torchmc {kind}.") from cause
    return unstamp(kind, stamped, str(path))
