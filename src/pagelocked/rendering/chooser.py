"""The chooser's form, with the profiles and the code that `assets/chooser.js` picks from."""

import json

from pagelocked import units
from pagelocked.checking.book import Book, Standing
from pagelocked.checking.figures import Figures
from pagelocked.checking.predictions import CLOSE_ENOUGH, curves
from pagelocked.checking.strategies import DIRECTIONS, TITLES, steps
from pagelocked.errors import MissingNumberError
from pagelocked.project import PROFILE
from pagelocked.record import Machine, Record
from pagelocked.rendering import chooser_code, markup
from pagelocked.rendering.markup import text

FIELDS = """
<label>Size of the array <span><input name="size" type="number" value="64" min="0.001" max="1000000"
step="any" required><select name="unit" aria-label="Unit"><option value="1024">KiB</option>
<option value="1048576" selected>MiB</option><option value="1073741824">GiB</option></select></span></label>
<label>Direction <select name="direction"><option value="upload">To the GPU</option>
<option value="download">From the GPU</option></select></label>
<label>Transfers <input name="transfers" type="number" value="10" min="1" max="1000000000" required></label>
<label>Re-reads of each <input name="rereads" type="number" value="1" min="0" max="1000000000" required></label>
"""  # noqa: E501


def form(book: Book, page: str) -> str:
    """Text from a record is in the options, escaped. The script's data holds only numbers."""
    usable = [
        (standing, found)
        for standing in book.standings[page]
        if (found := curves(Figures.of(standing.source.record)))
    ]
    if not usable or book.questions[page].unmeasured:
        return markup.block("No record has the profile that the chooser needs.")
    data = {
        "closeEnough": CLOSE_ENOUGH,
        "strategies": [
            {"name": name, "title": title, **{way: steps(name, way) for way in DIRECTIONS}}
            for name, title in TITLES.items()
        ],
        "machines": [
            {
                "curves": found,
                "gpuBytes": _room_for_a_copy(machine := standing.source.record.machine),
                "ramBytes": machine.ram_bytes,
                "checked": _how_it_fared(standing) + _age(standing.source.record),
            }
            for standing, found in usable
        ],
    }
    options = "".join(f"<option>{text(standing.source.label)}</option>" for standing, _ in usable)
    listed = {standing.source for standing, _ in usable}
    left_out = [source.label for source in book.sources if source not in listed]
    return markup.block(
        f'<form id="chooser" aria-label="Your workload" data-search-exclude hidden>{FIELDS}'
        f'<label>Machine <select name="machine">{options}</select></label></form>\n'
        '<div id="choice" data-search-exclude><noscript><p>The form needs JavaScript. The tables '
        'under <a href="#evidence">Evidence</a> give the winners for common cases, and '
        '<a href="#the-script">the script</a> has every strategy\'s code.</p></noscript></div>\n\n'
        f"{chooser_code.listings(book.questions[page].example)}\n\n{_left_out(left_out)}\n\n"
        f'<script type="application/json" id="chooser-data">{json.dumps(data)}</script>\n'
        '<script src="../assets/chooser.js"></script>'
    )


def _left_out(labels: list[str]) -> str:
    if not labels:
        return ""
    return (
        f"Not in the list, for want of a full profile: {markup.some_of(labels)}. "
        "`pagelocked measure pin-copy-or-map` adds one.\n{ .byline }"
    )


def _room_for_a_copy(machine: Machine) -> int:
    """An integrated GPU's memory must hold the original too."""
    return machine.gpu_bytes // 2 if machine.integrated else machine.gpu_bytes


def _age(record: Record) -> str:
    if record.profile and PROFILE.is_current(record.profile):
        return ""
    return " Its steps were timed with an earlier version of the code."


def _how_it_fared(standing: Standing) -> str:
    try:
        if standing.figures:
            error = units.percent(standing.figures.unread().chooser.median_error())
            return f"On this machine, predictions were typically {error} from the measured time."
    except MissingNumberError:
        pass
    return "These predictions were not checked on this machine."
