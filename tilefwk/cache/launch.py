"""A launch record: all that a runtime needs to start one kernel. It stands in for compiled code."""

import struct
from dataclasses import dataclass

from tilefwk.base.errors import DamagedEntryError

_FIXED = struct.Struct("<QQQII")  # tiling key, block dim, workspace, then two lengths


@dataclass(frozen=True)
class LaunchRecord:
    tiling_key: int
    block_dim: int
    workspace_bytes: int
    args_format: str
    tiling_data: bytes

    def to_bytes(self) -> bytes:
        args = self.args_format.encode("ascii")
        fixed = _FIXED.pack(
            self.tiling_key, self.block_dim, self.workspace_bytes, len(args), len(self.tiling_data)
        )
        return fixed + args + self.tiling_data

    @classmethod
    def from_bytes(cls, data: bytes) -> "LaunchRecord":
        if len(data) < _FIXED.size:
            raise DamagedEntryError("the launch record is cut short")
        key, block_dim, workspace_bytes, args_length, tiling_length = _FIXED.unpack_from(data)
        args_end = _FIXED.size + args_length
        args = data[_FIXED.size : args_end]
        if args_end + tiling_length != len(data) or not args.isascii():
            raise DamagedEntryError("the launch record does not match its own lengths")
        return cls(key, block_dim, workspace_bytes, args.decode("ascii"), data[args_end:])
