"""Whose numbers a page shows, and why a machine's are not among them."""

from pagelocked.checking.book import MachineResult, State
from pagelocked.checking.claims import Outcome
from pagelocked.rendering.evidence import markup
from pagelocked.rendering.evidence.markup import text
from pagelocked.rendering.pages import machines
from pagelocked.rendering.pages.verdicts import objections


def absence(result: MachineResult) -> str:
    """Why this machine has no numbers to show."""
    reason = result.measurement.reason if result.measurement else ""
    return {
        State.MISSING: "This script has not been measured on this machine.",
        State.STALE: "An earlier version of this script was measured. Its numbers are not shown.",
        State.FAILED: f"The script failed on this machine: {text(reason)}",
        State.NOT_APPLICABLE: f"Not applicable on this machine: {text(reason)}",
        State.CURRENT: "This machine's result lacks numbers that the page uses.",
    }[result.state]


def byline(lead: MachineResult | None) -> str:
    if not lead or not lead.measurement:
        return markup.box(
            "warning", "Not measured yet", "<p>No GPU has run this page's script as it stands.</p>"
        )
    link = machines.link(lead.file, "../")
    return markup.block(
        f"Numbers in the text: {link}, measured {lead.measurement.date}.\n{{ .byline }}"
    )


def reader_box(result: MachineResult) -> str:
    """For a reader whose record could not lead this page."""
    body = objections(result, [Outcome.HOLDS]) or f"<p>{absence(result)}</p>"
    yours = " Yours are in the first tab under Evidence." if result.figures else ""
    everything = '<a href="../your-machine.html">Everything that differs</a>'
    ending = f"<p>The answer below keeps our numbers.{yours} {everything}</p>"
    return markup.box("info", f"On your machine, {result.file.label}", body + ending)
