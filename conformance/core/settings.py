"""How hard a run tries, and on what.

The pytest plugin imports this into every project of its users. `bitparity.reference` brings NumPy
with it, so it is imported only where a value is checked.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field
from pathlib import Path
from typing import Any, Self

REPORT = Path("bitparity-report")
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
    def of(cls, profile: str, seed: int, tensors: object = None, skip: Sequence[str] = ()) -> Self:
        from bitparity.conformance.core.checks import check_names
        from bitparity.reference.base.errors import one_of, whole_number

        return cls(
            PROFILES[one_of("profile", profile, PROFILES)],
            whole_number("seed", seed, 0),
            None if tensors is None else str(tensors),
            check_names("skip", skip),
        )


def option(default: Any, help: str, flag: str = "", **keywords: Any) -> Any:
    """A field that is also a flag, which may be repeated if its default is `()`."""
    return field(default=default, metadata={"flag": flag, "keywords": {"help": help, **keywords}})


def flag_of(option: Field[Any], prefix: str = "--") -> str:
    flag: str = option.metadata["flag"] or f"--{option.name.replace('_', '-')}"
    return flag.replace("--", prefix)


@dataclass(frozen=True)
class RunOptions:
    """The options of a run. The commands' flags and pytest's `--parity-` ones are made from it."""

    target: str = option("auto", "auto, cuda, cuda:N or host.")
    libraries: Sequence[str] = option((), "Check this installed library instead.", "--library")
    sources: str | None = option(
        None, "A folder of .cu files in place of the shipped ones.", "--kernels"
    )
    specs: Sequence[str] = option((), "Check this kernel instead.", "--check")
    contract: str | None = option(
        None,
        "A contract, or your reference as FILE.py:function, unless the kernel names its own.",
    )
    example: str | None = option(
        None, "What makes a reference's arguments: FILE.py:function, or its name beside it."
    )
    keywords: Sequence[str] = option((), "An option or declaration, as KEY=VALUE.", "--set")
    device: str | None = option(None, "A torch device for your kernels: cpu, cuda or cuda:N.")
    profile: str = option("quick", "quick, standard or exhaustive.")
    seed: int = option(0, "The seed of the random inputs.")
    tensors: str | None = option(None, "A safetensors file, a folder, or a Hugging Face model.")
    skip: Sequence[str] = option((), "A check to skip.")
    known_failures: Sequence[str] = option((), "A TOML file of known failures.")
    timeout: float = option(
        120.0, "Seconds that one call may take. An import has five times as long."
    )
    shard: str | None = option(None, "Run only part I of N; `report` merges them.", metavar="I/N")
    spread: bool = option(False, "Show each worker one of its machine's GPUs.")
    out: Path = option(REPORT, "The folder for the report.")  # noqa: RUF009

    @classmethod
    def from_flags(cls, parsed: Mapping[str, Any]) -> Self:
        """None stands for a flag that was not given."""
        return cls(**{name: value for name, value in parsed.items() if value is not None})

    def __post_init__(self) -> None:
        from bitparity.reference.base.errors import InputError

        self.settings()
        self.shard_numbers()
        if not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise InputError(f"timeout is {self.timeout}; give seconds above 0, up to a week.")

    def settings(self) -> Settings:
        return Settings.of(self.profile, self.seed, self.tensors, self.skip)

    def shard_numbers(self) -> tuple[int, int] | None:
        """I and N."""
        from bitparity.reference.base.errors import InputError
        from bitparity.reports.model.record import MOST_SHARDS

        if self.shard is None:
            return None
        matched = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", self.shard.strip())
        if not matched or not 1 <= int(matched[1]) <= int(matched[2]) <= MOST_SHARDS:
            raise InputError(
                f"shard is {self.shard!r}; write I/N with I from 1 to N, such as 2/4, for up to "
                f"{MOST_SHARDS} shards."
            )
        return int(matched[1]), int(matched[2])
