"""The MkDocs plugin. It only adds files: a page for each machine, and what readers download."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import BasePlugin, event_priority
from mkdocs.structure.files import File, Files

from pagelocked import storage
from pagelocked.checking.book import Book
from pagelocked.rendering import markup, site


class GeneratedFiles(BasePlugin):  # type: ignore[no-untyped-call]
    def on_files(self, files: Files, /, *, config: MkDocsConfig) -> Files:
        book: Book = vars(config.plugins["macros"])["pages"].book
        entries = []
        for source in book.sources:
            name = f"machines/{source.slug}"
            title = str(markup.text(source.label))
            # Without a title in the front matter, the theme unescapes the label for <title>.
            stub = f'---\ntitle: "{title}"\n---\n{{{{ machine_page("{source.slug}") }}}}'
            files.append(File.generated(config, f"{name}.md", content=stub))
            files.append(
                File.generated(config, f"{name}.json", content=storage.encode(source.record))
            )
            entries.append({title: f"{name}.md"})
        config.nav = [*(config.nav or []), {"Machines": entries}]
        examples = book.project.examples().values()
        scripts = [path for each in examples for path in (each.script, each.twin) if path]
        for path in [*scripts, *book.project.snippets()]:
            name = path.relative_to(book.project.root).as_posix()
            files.append(File.generated(config, name, content=path.read_bytes()))
        return files

    @event_priority(-200)  # after the search index is written
    def on_post_build(self, *, config: MkDocsConfig) -> None:
        site.write_manifest(Path(config.site_dir))
