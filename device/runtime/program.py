"""A unit of compilation: one `.cu` file and the kernels to take from it."""

import re
from dataclasses import dataclass
from pathlib import Path

from bitparity.reference.base.errors import InputError

KERNEL_FOLDER = Path(__file__).parents[1] / "kernels"

_LOCAL_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Program:
    """`entries` are C++ names such as `cast<FP32, E4M3>`; `appendix` is source that they need.

    A `foreign` program is somebody else's, and may include CUDA's and the standard headers.
    """

    path: Path
    entries: tuple[str, ...]
    appendix: str = ""
    foreign: bool = False

    def text(self) -> str:
        return _read(self.path)

    def source(self) -> str:
        name = self.path.name.replace("\\", "\\\\").replace('"', '\\"')
        return f'#line 1 "{name}"\n{self.text()}\n#line 1 "generated"\n{self.appendix}\n'

    def fingerprint(self) -> list[str]:
        """Every text that the build depends on, local headers included."""
        texts = [self.source(), *self.entries]
        pending, seen = [self.path], {self.path}
        while pending:
            including = pending.pop()
            for name in _LOCAL_INCLUDE.findall(_read(including)):
                for folder in (including.parent, self.path.parent):
                    header = (folder / name).resolve()
                    if header not in seen and header.is_file():
                        seen.add(header)
                        pending.append(header)
                        texts.append(_read(header))
        return texts


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read the kernel source {path}: {error.strerror}.") from None


class CompileError(RuntimeError):
    """The compiler rejected a kernel. The message holds its output."""
