"""MkDocs hooks: the site's pages that are not in docs/, and the links that lead out of it."""

import pkgutil
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_PUBLIC = [
    module.name
    for module in pkgutil.iter_modules([str(_ROOT / "python" / "tilewire")])
    if not module.name.startswith("_")
]
_MODULES = ["tilewire", *(f"tilewire.{name}" for name in _PUBLIC)]


def on_config(config: MkDocsConfig) -> None:
    """Puts a page for each public module at the head of the section "Reference"."""
    (section,) = (item["Reference"] for item in config.nav or [] if "Reference" in item)
    section[:0] = [{module: f"reference/{module}.md"} for module in _MODULES]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        "index.md": _as_if_in_docs("README.md"),
        "changelog.md": _as_if_in_docs("CHANGELOG.md"),
    }
    for module in _MODULES:
        pages[f"reference/{module}.md"] = f"::: {module}\n"
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """The site holds no source files, so a link to one becomes its path in the repository."""

    def as_path(link: re.Match[str]) -> str:
        text, path = link.groups()
        return f"`{path}`" if path.endswith(text.strip("`/")) else f"{text} (`{path}`)"

    return re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", as_path, markdown)


def _as_if_in_docs(name: str) -> str:
    text = re.sub(r"\]\((?!https?:|#)", "](../", (_ROOT / name).read_text(encoding="utf-8"))
    return text.replace("](../docs/", "](").replace("](../CHANGELOG.md", "](changelog.md")
