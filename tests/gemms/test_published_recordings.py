"""The replaying script, on our own recordings from an H200, in the form of the published files."""

import ml_dtypes
import numpy as np
import published_recordings
import pytest
from golden import cases_starting, golden

from bitparity import reference as ref


@pytest.fixture
def folder(tmp_path):
    names = cases_starting("cublas.wgmma.e4m3.e4m3.")
    recorded = golden(next(name for name in names if name.endswith(".p0")))
    a, b = (recorded[x].view(ml_dtypes.float8_e4m3fn).astype(np.float32) for x in "ab")
    rows, columns = np.indices(recorded["d"].shape).reshape(2, -1)[:, :30]
    files = {
        "a_H200_E4M3": (a[rows], "08x"),
        "b_H200_E4M3": (b[columns], "08x"),
        "c_H200_fp32": (np.ones((30, 1), np.float32), "032b"),
        "d_H200_fp32": (recorded["d"][rows, columns, None], "032b"),
    }
    (tmp_path / "H200/E4M3").mkdir(parents=True)
    for name, (values, spec) in files.items():
        lines = (" ".join(format(word, spec) for word in row) for row in values.view(np.uint32))
        (tmp_path / f"H200/E4M3/{name}.txt").write_text("\n".join(lines))
    return tmp_path


def test_one_changed_bit_is_found(folder, capsys):
    assert published_recordings.main(folder) == 0
    assert "30 of 30 recordings" in capsys.readouterr().out
    path = folder / "H200/E4M3/d_H200_fp32.txt"
    words = path.read_text()
    path.write_text(words[:-1] + "10"[int(words[-1])])
    assert published_recordings.main(folder) == 1
    assert "29 of 30; line 30 is the first to differ" in capsys.readouterr().out


def test_a_wrong_folder_or_a_damaged_file_is_named(folder):
    with pytest.raises(ref.InputError, match="has no folder such as H100/bf16"):
        published_recordings.main(folder / "H200")
    path = folder / "H200/E4M3/c_H200_fp32.txt"
    for text, message in (("0", "do not hold the same"), ("0x3f", r"cannot read .*c_H200")):
        path.write_text(text)
        with pytest.raises(ref.InputError, match=message):
            published_recordings.main(folder)
