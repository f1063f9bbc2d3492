"""The least time for some bytes and some arithmetic, on the GPU that is there."""

from dataclasses import dataclass
from pathlib import Path

import peers

FLOPS_PER_US = 600e6


@dataclass(frozen=True)
class Limits:
    """A line through the times of `graft bench`'s kernel that only reads."""

    start_us: float
    bytes_per_us: float

    @classmethod
    def measure(cls, graft: Path) -> "Limits":
        keys = (4096, 131072)
        shapes = [f"--shape=1,8,8,128,{count}" for count in keys]
        rows = peers.run_graft(graft, "decode", *shapes)["rows"]
        few, many = (2 * 8 * 128 * 2 * count for count in keys)
        rate = (many - few) / (rows[1]["read_us"] - rows[0]["read_us"])
        return cls(rows[0]["read_us"] - few / rate, rate)

    def microseconds(self, moved: float, flops: float = 0) -> float:
        return max(self.start_us + moved / self.bytes_per_us, flops / FLOPS_PER_US)
