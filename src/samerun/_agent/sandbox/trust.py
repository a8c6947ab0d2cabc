"""What the user vouches for, where samerun cannot redirect it: a program, a library or a host."""

from collections.abc import Mapping

VARIABLE = "SAMERUN_TRUST"


def trusted(env: Mapping[str, str]) -> set[str]:
    return set(env.get(VARIABLE, "").replace(",", " ").split())


def refusal(kind: str, name: str) -> str:
    return (
        f"samerun refused {kind} {name}, since on this machine it cannot keep that from changing your files. "
        f"If it changes none that you need, set {VARIABLE}={name}"
    )


def remote_refusal(what: str, name: str) -> str:
    return (
        f"samerun refused {what}, since a checked run must not change anything on another machine or service. "
        f"If it changes nothing that you need, set {VARIABLE}={name}"
    )
