"""The manual as a site. It is read inside hospitals, so it may fetch nothing from another host."""

import re
import shutil
import subprocess
import sys

import pytest
from bs4 import BeautifulSoup

pytest.importorskip("sphinx", reason="it needs the extra `docs`")


def build(source, site):
    flags = ["--quiet", "--fail-on-warning", "--conf-dir", source / "docs"]
    return subprocess.run(
        [sys.executable, "-m", "sphinx", *flags, source, site], capture_output=True, text=True
    )


def test_the_site_loads_only_its_own_files(checkout, tmp_path):
    assert (built := build(checkout, tmp_path)).returncode == 0, built.stderr
    assert (tmp_path / "index.html").exists()
    for page in tmp_path.rglob("*.html"):
        for tag in BeautifulSoup(page.read_text("utf-8"), "html.parser").select("[src], link[href]"):
            address = (tag.get("src") or tag["href"]).partition("?")[0]
            assert address == "#" or (page.parent / address).is_file(), f"{page.name} loads {address}"
    for style in tmp_path.rglob("*.css"):
        assert not re.search(r"""(url\(|@import )["']?(https?:)?//""", style.read_text("utf-8")), style.name


def test_broken_links_and_unlisted_pages_fail_the_build(checkout, tmp_path):
    shutil.copytree(checkout / "docs" / "_static", (docs := tmp_path / "docs") / "_static")
    shutil.copy(checkout / "docs" / "conf.py", docs)
    (tmp_path / "README.md").write_text("# Top\n\n## All\n\n### Pages\n\n- [A](docs/a.md)\n")
    (docs / "a.md").write_text(
        "# A\n\n[One](gone.md), [two](../README.md#nowhere), [three](../README.md#all)\n"
    )
    (docs / "unlisted.md").write_text("# B\n")
    built = build(tmp_path, tmp_path / "build")
    assert built.returncode and built.stderr.count("WARNING") == 3
    assert all(word in built.stderr for word in ("gone", "nowhere", "unlisted"))
