"""Sphinx's settings. The site is the checkout's own Markdown, so a link that works there works here too."""

import re
import shutil

project = html_title = "octjax"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md", "benchmarks/README.md"]
exclude_patterns = [".*", "build"]  # not even searched
extensions = ["myst_parser"]
myst_heading_anchors = 3  # named as GitHub names them
nitpicky = True
highlight_language = "none"
smartquotes = False  # They would turn a flag's two hyphens into a dash.

html_theme = "furo"  # It uses the reader's own fonts, and fetches nothing.
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = html_show_sphinx = html_copy_source = html_use_index = False


def add_navigation(app, page, source):
    """Makes the sidebar from the README's lists of pages. A page that they lack fails the build."""
    if page == root_doc:
        for title, pages in re.findall(r"^### (.*)\n\n((?:- .*\n)+)", source[0], re.MULTILINE):
            files = "\n".join(re.findall(r"\]\((.*?)\)", pages))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{files}\n```\n"


def add_index(app, error):
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
