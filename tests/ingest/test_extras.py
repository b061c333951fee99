import pytest

from octjax.common.extras import MissingExtra, require


def test_a_missing_system_library_is_not_blamed_on_the_extra(tmp_path, monkeypatch):
    complaint = "libGL.so.1: cannot open shared object file: No such file or directory"
    (tmp_path / "needs_opencv.py").write_text(f"raise ImportError({complaint!r})")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingExtra, match=r"system library libGL\.so\.1.*apt-get install libgl1") as refusal:
        require("needs_opencv", "topcon", "Reading Topcon files")
    assert "pip install" not in str(refusal.value)
