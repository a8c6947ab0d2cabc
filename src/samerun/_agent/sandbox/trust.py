"""What the user vouches for, on a machine whose kernel cannot protect their files."""

from collections.abc import Mapping

VARIABLE = "SAMERUN_TRUST"


def trusted(env: Mapping[str, str]) -> set[str]:
    return set(env.get(VARIABLE, "").replace(",", " ").split())


def refusal(kind: str, name: str) -> str:
    return (
        f"samerun refused {kind} {name}, since on this machine it cannot keep that from changing your files. "
        f"If it changes none that you need, set {VARIABLE}={name}"
    )
