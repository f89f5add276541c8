"""These tests check how the user's own files are told from installed ones."""

import pytest

from nbpar.transfer.code.code_names import is_users_file


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("tool/__init__.py", False),
        ("tool/inner/part.py", False),
        ("single.py", False),
        ("space/member/part.py", False),
        ("space/mine.py", True),
        ("helpers.py", True),
        ("project/__init__.py", True),
    ],
)
def test_a_file_is_a_librarys_if_a_record_lists_it(tmp_path, monkeypatch, file, is_users):
    records = {
        "tool": ["tool/__init__.py", "tool/inner/part.py", "single.py", "space/member/part.py"],
        "project": ["__editable__.project-1.pth"],
    }
    for name, files in records.items():
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/RECORD").write_text("".join(f"{f},,\n" for f in files))
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert is_users_file(str(tmp_path / file)) == is_users
