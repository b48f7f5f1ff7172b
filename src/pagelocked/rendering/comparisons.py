"""Two pages that hold records against each other: all of them, and the reader's against ours."""

from collections.abc import Sequence

from msgspec.structs import replace

from pagelocked import units
from pagelocked.checking.book import Book, Source, State
from pagelocked.checking.claims import Outcome
from pagelocked.diagnosing import description, differences, verdict
from pagelocked.diagnosing.differences import NO_EXAMPLE
from pagelocked.project import page_of
from pagelocked.record import Record
from pagelocked.rendering import machines, markup, verdicts
from pagelocked.rendering.markup import Safe, text

ALL_MACHINES, YOUR_MACHINE = "machines.md", "your-machine.md"
NOISE = (
    "A timing is listed only if the two sides stay more than a tenth apart in every process. "
    "Virtual machines with the same GPU can differ this much, so do not blame the GPU alone."
)


def all_machines(book: Book) -> str:
    sources = book.sources
    parts = [
        "# How do the machines compare?",
        f"This site was built from: {', '.join(map(machines.link, sources)) or 'no record'}.",
    ]
    if len(sources) < 2:
        return "\n\n".join([*parts, "`pagelocked build --record FILE` adds one to compare with."])
    labels, records = [each.label for each in sources], [_current(book, each) for each in sources]
    rows = description.side_by_side(records)
    unlike = description.differing(rows)
    alike = [(name, values[0]) for name, values in rows.items() if name not in unlike]
    return "\n\n".join(
        [
            *parts,
            "## Copy speed",
            markup.by_machine("Copy", labels, _copies(records)),
            "## Hardware and software",
            markup.by_machine("Differs", labels, unlike) if unlike else "Nothing differs.",
            markup.folded("The same on all", markup.table(["Part", "Every machine"], alike)),
            "## Claims on which they disagree",
            _disputed(book) or "None. Where a claim applies, every machine gives the same verdict.",
            "## Timings that differ beyond the noise",
            _extremes(book, dict(zip(labels, records, strict=True))),
        ]
    )


def your_machine(book: Book) -> str:
    title = "# Where does my machine differ?"
    readers = [source for source in book.sources if not source.shipped]
    if not readers:
        return (
            f"{title}\n\nThis site was built without a record of yours. With one, your numbers "
            "lead the pages, and this page gathers every claim, fact and timing that differs "
            "from ours.\n\n```shell\npagelocked measure --out mine.json\n"
            "pagelocked build --record mine.json\n```"
        )
    reader, shipped = readers[0], [source for source in book.sources if source.shipped]
    own, ours = _current(book, reader), [_current(book, source) for source in shipped]
    rates = verdict.rates(own, {source.label: source.record for source in shipped})
    facts = [
        [_script(book, name), fact, theirs, mine]
        for name, fact, theirs, mine in differences.changed_facts(own, ours)
    ]
    rows = description.side_by_side([own, *ours])
    unlike = {name: values for name, values in rows.items() if values[0] not in values[1:]}
    return "\n\n".join(
        [
            title,
            f"Your machine, {machines.link(reader)}, against the records shipped with the site. "
            f"For every record side by side, see [all machines]({ALL_MACHINES}).",
            "## The doctor's verdict",
            markup.table(*verdict.as_table(rates, verdict.ceiling(own))) if rates else "",
            machines.findings(book, reader, ""),
            "## Claims that differ or are unsettled",
            _not_holding(book, reader) or "None, of those that your record could check.",
            "## Timings beyond all of ours",
            _beyond_ours(book, own, ours),
            "## Facts that differ",
            markup.table(["Page", "Fact", "Ours", "Yours"], facts) if facts else "None.",
            "## Hardware and software that differ",
            markup.by_machine("Part", [each.label for each in [reader, *shipped]], unlike)
            if unlike
            else "None.",
            _without_result(book, reader),
        ]
    )


def _current(book: Book, source: Source) -> Record:
    """Without stale results, and without those of scripts that this site lacks."""
    names = [
        question.example.name
        for page, question in book.questions.items()
        if book.standing(page, source).figures
    ]
    return replace(source.record, examples={name: source.record.examples[name] for name in names})


def _copies(records: Sequence[Record]) -> dict[str, list[str]]:
    columns = [
        {"Size": units.size(own[0].nbytes)} | {r.copy: r.figure(own[0].nbytes) for r in own}
        if (own := verdict.rates(record, {}))
        else {}
        for record in records
    ]
    return {row: [each.get(row, "") for each in columns] for row in ["Size", *verdict.COPIES]}


def _script(book: Book, example: str) -> Safe:
    """A link in HTML, since Markdown is not read inside a table of ours."""
    if example == NO_EXAMPLE:
        return Safe("The profile")
    page = page_of(example)
    return Safe(f'<a href="{page.removesuffix(".md")}.html">{text(book.questions[page].title)}</a>')


def _disputed(book: Book) -> str:
    return "\n".join(
        f"- *{question.title}* "
        f"{verdicts.quote_claim(question, book.standings[question.page], claim, '')}"
        for question, claim, _ in differences.disputed_claims(book, book.sources)
    )


def _not_holding(book: Book, reader: Source) -> str:
    parts = []
    for page, question in book.questions.items():
        standing = book.standing(page, reader)
        if items := verdicts.objections(standing, (Outcome.HOLDS, Outcome.NOT_APPLICABLE)):
            parts.append(f"**[{question.title}]({page})**{markup.block(items)}")
    return "\n\n".join(parts)


def _extremes(book: Book, records: dict[str, Record]) -> str:
    found = differences.extremes({k: differences.spans(v) for k, v in records.items()})
    rows = [
        [
            _script(book, name) + f" ({len(group)})",
            (change := group[0]).work.title,
            f"{found[change][0]}: {change.figure(change.before)}",
            f"{found[change][1]}: {change.figure(change.after)}",
        ]
        for name, group in differences.by_example(list(found)).items()
    ]
    return _timings(["Fastest", "Slowest"], rows)


def _beyond_ours(book: Book, own: Record, ours: Sequence[Record]) -> str:
    changes = differences.beyond_all(differences.spans(own), [*map(differences.spans, ours)])
    rows = [
        [
            _script(book, name) + f" ({len(group)})",
            (change := group[0]).work.title,
            change.figure(change.before),
            f"{change.figure(change.after)}, {change.words}",
        ]
        for name, group in differences.by_example(changes).items()
    ]
    return _timings(["Our nearest", "Yours"], rows)


def _timings(sides: list[str], rows: list[list[Safe | str]]) -> str:
    if not rows:
        return "None, of those that the same code measured at the same size."
    return (
        f"{NOISE} Each row gives how many of a page's timings differ, and the one that differs "
        "most, as its script names it. `pagelocked compare --all` lists them all."
        + markup.table(["Page", "Timing", *sides], rows)
    )


def _without_result(book: Book, reader: Source) -> str:
    groups: dict[State, list[str]] = {}
    for page, question in book.questions.items():
        if (state := book.standing(page, reader).state) is not State.CURRENT:
            groups.setdefault(state, []).append(f"[{question.title}]({page})")
    parts = [
        f"**{state.value.capitalize()}:** {' · '.join(pages)}" for state, pages in groups.items()
    ]
    return "\n\n".join(["## Pages without your numbers", *parts]) if parts else ""
