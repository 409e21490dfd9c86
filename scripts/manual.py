"""A MkDocs hook that gives the site the repository's own layout.

One relative link then works both on GitHub and on the site, and those of the README are checked.
"""

from __future__ import annotations

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

BESIDE_THE_DOCS = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE", "examples/*.py")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    paths = [path.relative_to(root) for pattern in BESIDE_THE_DOCS for path in root.glob(pattern)]
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        paths.append(Path("docs", file.src_uri))
    for path in paths:
        files.append(File(path.as_posix(), str(root), config.site_dir, config.use_directory_urls))
    return files
