"""What the sides run on, and how that differs. A record of an earlier release says nothing of it."""

import zlib
from collections.abc import Iterator

from samerun._core.findings import SetupDifference
from samerun._core.record import schema
from samerun._core.record.layout import unpack
from samerun._driver.records.run import Run

_NOT_SET = ("None", "False")


def setup_of(run: Run | None) -> schema.Setup | None:
    return next((event for stream in run.streams for event in stream.all(schema.Setup)), None) if run else None


def differences(reference: Run | None, candidate: Run) -> tuple[SetupDifference, ...]:
    """The likeliest causes first: the code, the packages that train, the settings, and then the other packages."""
    theirs, own = setup_of(reference), setup_of(candidate)
    if theirs is None or own is None:
        return ()
    training = {"torch", *(line[0] for run in (reference, candidate) if run for line in run.first.library_lines())}
    packages = list(_packages(theirs, own))
    python = [SetupDifference("python", "Python", theirs.python, own.python)] if theirs.python != own.python else []
    return (
        *_commits(theirs, own),
        *python,
        *(one for one in packages if one.name in training),
        *_settings(theirs, own),
        *(one for one in packages if one.name not in training),
    )


def _commits(theirs: schema.Setup, own: schema.Setup) -> Iterator[SetupDifference]:
    for package in sorted(theirs.commits.keys() | own.commits.keys()):
        # A package with no checkout of its own is in the script's.
        sides = [
            side.commits.get(package, side.commits.get("") if package in side.code else None) for side in (theirs, own)
        ]
        if sides[0] != sides[1] and None not in sides:
            yield SetupDifference("commit", f"commit of {package}" if package else "commit", *sides)


def _packages(theirs: schema.Setup, own: schema.Setup) -> Iterator[SetupDifference]:
    """That only one side has imported a package says nothing, unless the other lacks it: it may have been preloaded."""
    installed = [set(unpack(side.installed)) for side in (theirs, own)]
    for name in sorted(theirs.packages.keys() | own.packages.keys()):
        versions = theirs.packages.get(name), own.packages.get(name)
        has = [zlib.crc32(name.encode(errors="replace")) in names for names in installed]
        is_lacking = all(installed) and has == [version is not None for version in versions]
        if versions[0] != versions[1] and (None not in versions or is_lacking):
            yield SetupDifference("package", name, *versions)


def _settings(theirs: schema.Setup, own: schema.Setup) -> Iterator[SetupDifference]:
    """A setting that one side's release lacks is no difference, but a key that one side's configuration lacks is."""
    for group in (group for group in own.settings if group in theirs.settings):
        sides = theirs.settings[group], own.settings[group]
        for name in {**sides[1], **sides[0]}:
            values = sides[0].get(name), sides[1].get(name)
            is_given = group != schema.TORCH and "." in name and (values[0] or values[1]) not in _NOT_SET
            if values[0] != values[1] and (None not in values or is_given):
                yield SetupDifference("switch" if group == schema.TORCH else "setting", f"{group}.{name}", *values)
