"""Lists of devices, and the place of an object among their ranks."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ._errors import Error

Devices: TypeAlias = str | Sequence[int | str]


def device_list(devices: Devices) -> str:
    """As the library takes it, which checks the names."""
    bad = Error(f"devices {devices!r} is not a list such as '0,1' or ['cpu', 'cpu']")
    if isinstance(devices, bytes) or not isinstance(devices, Iterable):
        raise bad
    entries = [devices] if isinstance(devices, str) else devices
    text = ",".join(map(str, entries))
    if not text or not text.isprintable():
        raise bad
    return text


def split_of(
    devices: Devices | None, split_keys: bool | None
) -> tuple[str | None, int]:
    """The fields of graft_options."""
    if devices is None and split_keys is not None:
        raise Error("split_keys needs devices")
    keys = 0 if split_keys is None else 1 if split_keys else -1
    return None if devices is None else device_list(devices), keys


def check_one_choice(device: str, devices: Devices | None) -> None:
    if devices is not None and device != "auto":
        raise Error("give either device or devices")


class Ranked:
    """`rank` is the first of the `ranks` that this process runs."""

    def __init__(self, place: tuple[int, int, int]) -> None:
        self.rank, self.ranks, self._processes = place
