"""Unpacks packages of conda-forge into a folder, for scripts/setup."""

import argparse
import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import rattler

CHANNELS = ["conda-forge"]


async def choose(
    gateway: rattler.Gateway, programs: list[str], packages: list[str]
) -> list[rattler.RepoDataRecord]:
    """The programs with what they need to run, and the packages alone."""
    records: list[rattler.RepoDataRecord] = []
    if programs:
        machine = rattler.VirtualPackage.detect()
        records += await rattler.solve(
            CHANNELS, programs, gateway, virtual_packages=machine
        )
    platforms = [rattler.Subdir.current(), rattler.Subdir("noarch")]
    for package in packages:
        found = await gateway.query(CHANNELS, platforms, [package], recursive=False)
        builds = [record for platform in found for record in platform]
        if not builds:
            sys.exit(f"conda-forge has no {package} for {platforms[0]}")
        records.append(max(builds, key=lambda x: (x.version, x.build_number)))
    return records


def keep_licences(folder: Path, packages: list[str]) -> None:
    names = {package.split()[0] for package in packages}
    for path in folder.glob("conda-meta/*.json"):
        record = rattler.PrefixRecord.from_path(path)
        texts = Path(str(record.extracted_package_dir), "info/licenses")
        if record.name.normalized in names and texts.is_dir():
            shutil.copytree(texts, folder / "licenses" / record.name.normalized)


async def unpack(folder: Path, programs: list[str], packages: list[str]) -> None:
    # Beside the folder, so that files are linked and not copied.
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        cache = Path(name)
        records = await choose(rattler.Gateway(cache / "index"), programs, packages)
        await rattler.install(records, folder, cache / "files", show_progress=False)
        keep_licences(folder, packages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("packages", nargs="*", help="without their dependencies")
    parser.add_argument("--programs", nargs="+", default=[], help="with theirs")
    given = parser.parse_args()
    asyncio.run(unpack(given.folder.absolute(), given.programs, given.packages))


if __name__ == "__main__":
    main()
