"""A MkDocs hook that lays the site out like the repository, so that one link works in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The theme's files, the pages, and whichever files of the repository the pages link to."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    linked = [
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+)\)", page.read_text(encoding="utf-8"))
    ]
    styles = [ROOT / name for name in config.extra_css]
    paths = sorted(path.relative_to(ROOT) for path in {*pages, *linked, *styles} if path.is_file())
    own = [File(p.as_posix(), str(ROOT), config.site_dir, config.use_directory_urls) for p in paths]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *own])
