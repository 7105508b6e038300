"""How hard a run tries, and on what."""

from dataclasses import dataclass

from bitparity.reference.base.errors import InputError, one_of, whole_number

_LONGEST_TIMEOUT = 7 * 24 * 3600


@dataclass(frozen=True)
class Profile:
    """Every profile keeps every special value; they differ in how much else they try."""

    name: str
    examples: int  # random inputs for each dtype
    case_elements: int  # a fixed case with more elements than this is thinned
    tensor_elements: int | None  # sampled from the user's tensors for each dtype; None takes all


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("quick", examples=6, case_elements=1 << 17, tensor_elements=1 << 17),
        Profile("standard", examples=40, case_elements=1 << 21, tensor_elements=1 << 22),
        Profile("exhaustive", examples=400, case_elements=1 << 24, tensor_elements=None),
    )
}


@dataclass(frozen=True)
class Settings:
    profile: Profile = PROFILES["quick"]
    seed: int = 0
    tensors: str | None = None
    skip: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, profile: str, seed: int, tensors: object = None, skip: tuple[str, ...] = ()
    ) -> "Settings":
        return cls(
            PROFILES[one_of("profile", profile, PROFILES)],
            whole_number("seed", seed, 0),
            None if tensors is None else str(tensors),
            skip,
        )


def checked_timeout(seconds: float) -> float:
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise InputError(f"timeout is {seconds}; give seconds above 0, up to a week.")
    return seconds
