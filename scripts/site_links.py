"""A MkDocs hook. Pages link to files outside docs/, such as examples, so those are copied into the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_UPWARD_LINK = re.compile(r"(?<=\]\()\.\./[^)#]+")


def _outside(link: str, page: File) -> str | None:
    """The target's path from the root of the repository, if it is outside docs/."""
    target = posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), link))
    return target.removeprefix("../") if target.startswith("../") else None


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    for page in files.documentation_pages():
        for link in _UPWARD_LINK.findall(page.content_string):
            path = _outside(link, page)
            if path and (root / path).is_file() and path not in files.src_uris:
                files.append(File.generated(config, path, abs_src_path=str(root / path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """The copies lie one folder further down than the originals."""
    return _UPWARD_LINK.sub(
        lambda link: link[0].removeprefix("../") if _outside(link[0], page.file) else link[0], markdown
    )
