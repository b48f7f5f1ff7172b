"""Whose numbers a page shows, and why a machine's are not among them."""

from pagelocked.checking.book import Standing, State
from pagelocked.checking.claims import Outcome
from pagelocked.rendering import machines, markup
from pagelocked.rendering.markup import text
from pagelocked.rendering.verdicts import objections


def absence(standing: Standing) -> str:
    """Why this machine has no numbers to show."""
    reason = standing.result.reason if standing.result else ""
    return {
        State.MISSING: "This script has not been measured on this machine.",
        State.STALE: "An earlier version of this script was measured. Its numbers are not shown.",
        State.FAILED: f"The script failed on this machine: {text(reason)}",
        State.NOT_APPLICABLE: f"Not applicable on this machine: {text(reason)}",
        State.CURRENT: "This machine's result lacks numbers that the page uses.",
    }[standing.state]


def byline(lead: Standing | None) -> str:
    if not lead or not lead.result:
        return markup.box(
            "warning", "Not measured yet", "<p>No GPU has run this page's script as it stands.</p>"
        )
    link = machines.link(lead.source, "../")
    return markup.block(f"Numbers in the text: {link}, measured {lead.result.date}.\n{{ .byline }}")


def reader_box(standing: Standing) -> str:
    """For a reader whose record could not lead this page."""
    body = objections(standing, [Outcome.HOLDS]) or f"<p>{absence(standing)}</p>"
    yours = " Yours are in the first tab under Evidence." if standing.figures else ""
    everything = '<a href="../your-machine.html">Everything that differs</a>'
    ending = f"<p>The answer below keeps our numbers.{yours} {everything}</p>"
    return markup.box("info", f"On your machine, {standing.source.label}", body + ending)
