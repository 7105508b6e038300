"""Adding an operation as CONTRIBUTING.md says, in a copy of the packages."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from command import COMMAND

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()


def test_one_file_makes_an_operation(tmp_path):
    contract, kernel = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    packages = tmp_path / "site" / "bitparity"
    for name in ("reference", "device", "reports", "conformance"):
        shutil.copytree(ROOT / name, packages / name)
    (packages / re.search(r"Save this as `(.*?)`", GUIDE)[1]).write_text(contract)

    def bitparity(*arguments):
        environment = os.environ | {"PYTHONPATH": str(packages.parent)}
        done = subprocess.run(
            [*COMMAND, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    assert "def cast_centred(x, bias):" in bitparity("new", "cast/centred")[1]
    assert "bias   values [cols]" in bitparity("explain", "cast/centred")[1]
    (tmp_path / "centred.py").write_text(kernel)
    status, output = bitparity("check", "centred.py")
    assert status == 0, output
    (tmp_path / "wrong.py").write_text(kernel.replace(" - ", " + "))
    status, output = bitparity("check", "wrong.py", "-k", "values")
    assert status == 1, output
    assert "it adds the bias" in output
    status, output = bitparity("run", "--target", "host", "-k", "cast/e2m1 and tiny")
    assert status == 0, output
