"""MkDocs hooks that let pages written for GitHub work on the site.

The pages link to files outside docs/, which MkDocs does not publish. So the README and its
neighbours become pages of the site, and so does each source file or folder that a page links to.
A link to a file that does not exist is left alone, for the strict build to report.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
ROOT_PAGES = "README.md", "CONTRIBUTING.md", "CHANGELOG.md"
LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    linked = {
        (Path(page.abs_src_path).parent / link).resolve()
        for page in files.documentation_pages()
        for link in LINKED_PATH.findall(page.content_string)
    }
    for path in sorted(linked):
        if path.exists() and (uri := _site_uri(path)).startswith("source/"):
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=_listing(path), inclusion=unlisted))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.abs_src_path is None:
        return markdown  # A listing of source code.

    def relink(link: re.Match[str]) -> str:
        path = (Path(page.file.abs_src_path).parent / link[0]).resolve()
        if not path.exists():
            return link[0]
        return os.path.relpath(_site_uri(path), Path(page.file.src_uri).parent)

    # Unlike GitHub, Python-Markdown renders a table inside an HTML element only if told to.
    return LINKED_PATH.sub(relink, markdown).replace("<details>", "<details markdown>")


def _site_uri(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    name = str(path.relative_to(ROOT))
    return name if name in ROOT_PAGES else f"source/{name}.md"


def _listing(path: Path) -> str:
    """A page that shows a file, or the Python files of a folder."""
    return "\n".join(
        f"# `{file.relative_to(ROOT)}`\n\n````{file.suffix[1:]}\n{file.read_text()}````\n"
        for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])
    )
