"""A machine's own page."""

from pagelocked import units
from pagelocked.checking.book import Book, Source
from pagelocked.checking.figures import Figures, MissingNumberError
from pagelocked.record import Machine
from pagelocked.rendering import markup
from pagelocked.rendering.evidence import Evidence
from pagelocked.rendering.markup import text
from pagelocked.verifiable import unverified

COPIES = ["pinned upload", "pinned download", "pageable upload", "pageable download", "memcpy"]
COSTS = ["allocate pinned", "free pinned", "register", "unregister"]


def describe(machine: Machine) -> list[tuple[str, object]]:
    link = machine.link
    rows: list[tuple[str, object]] = [
        ("GPU", machine.gpu),
        (
            "GPU memory",
            "shared with the CPU" if machine.integrated else units.size(machine.gpu_bytes),
        ),
        ("Compute capability", machine.compute_capability),
        ("Link under load", link and f"PCIe {link.generation} x{link.width}"),
        ("Fastest link possible", link and f"PCIe {link.max_generation} x{link.max_width}"),
        ("CPU", machine.cpu),
        ("Usable cores", machine.cores),
        ("RAM", machine.ram_bytes and units.size(machine.ram_bytes)),
        ("NUMA nodes visible", machine.numa_nodes),
        ("Transparent huge pages", machine.huge_pages),
        ("Virtual machine", {True: "yes", False: "no", None: None}[machine.virtual]),
    ]
    return [(name, "not reported" if value is None else value) for name, value in rows]


def page(book: Book, source: Source) -> str:
    origin = "shipped with the site" if source.shipped else "added to this build"
    return "\n\n".join(
        [
            f"# {text(source.label)}",
            f"Everything here comes from [one record]({source.slug}.json){{ download }}, {origin}.",
            markup.table(["Part", "This machine"], describe(source.record.machine)),
            "## Profile",
            _profile(source),
            "## Results",
            _results(book, source),
            _tests(book, source),
            "## Software",
            _software(source),
        ]
    )


def _profile(source: Source) -> str:
    profile = source.record.profile
    if not profile or profile.outcome != "measured":
        return "This record has no profile."
    figures = Figures(source.record.machine, profile.runs)
    evidence = Evidence(figures)
    try:
        size = units.size(figures.xs(COPIES[0])[-1])
        return (
            "A fixed set of copies and costs, timed through the driver, without numba's overhead."
            + evidence.bars(COPIES, f"Copying {size}", ceiling=True)
            + markup.folded("Copy speed at every size", evidence.table(COPIES))
            + evidence.table(COSTS, y="seconds")
        )
    except MissingNumberError as error:
        if source.shipped:
            raise
        return f"This record's profile is incomplete: {text(error)}"


def _results(book: Book, source: Source) -> str:
    rows = ["| Question | Result | Claims |", "|---|---|---|"]
    for name, question in book.questions.items():
        standing = book.standings[name][book.sources.index(source)]
        outcomes = [verdict.outcome.value for verdict in standing.verdicts.values()]
        tally = ", ".join(f"{each}: {outcomes.count(each)}" for each in dict.fromkeys(outcomes))
        date = f" {standing.result.date}" if standing.result else ""
        rows.append(f"| [{question.title}](../{name}) | {standing.state.value}{date} | {tally} |")
    return "\n".join(rows)


def _tests(book: Book, source: Source) -> str:
    blocks = {name: code for name, code in book.verifiable.items() if "::" in name}
    passed = len(blocks) - len(unverified(blocks, source.record))
    verified = sum(snippet.is_verified(source.record) for snippet in book.snippets.values())
    return (
        f"Passed on this GPU: {passed} of the {len(blocks)} short code blocks, and the tests of "
        f"{verified} of the {len(book.snippets)} snippets."
    )


def _software(source: Source) -> str:
    results = [*source.record.examples.values(), *filter(None, [source.record.profile])]
    versions: dict[str, set[str]] = {}
    for result in results:
        for name, version in result.versions.items():
            versions.setdefault(name, set()).add(version)
    rows = [(name, ", ".join(sorted(found))) for name, found in versions.items()]
    return markup.table(["Software", "Version"], rows)
