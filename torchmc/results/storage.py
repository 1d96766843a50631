"""Versioned files of plain tensors."""

import glob
import os
import uuid
from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 1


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
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(stamp(kind, content), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def discard_partial(target: Path) -> None:
    """Remove what a process left behind if it was killed while writing `target`."""
    for partial in target.parent.glob(f"{glob.escape(target.name)}.{'?' * 8}.partial"):
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
    """Onto the host, wherever it was saved."""
    with Path(path).expanduser().open("rb") as file:
        try:
            stamped = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as cause:
            raise ValueError(f"{path} is truncated, damaged or not a torchmc {kind}.") from cause
    return unstamp(kind, stamped, str(path))
