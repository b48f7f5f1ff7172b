"""What the theme's search index lacks. It ranks sections, and a question is a whole page."""

import html
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

# Every script ends in the same lines, and a listing makes a poor preview.
_LISTINGS = ("#the-script", "#the-file")


def improve(entries: list[dict[str, Any]], url: str, meta: Mapping[str, Any]) -> None:
    """Gives the page's first entry two fields that are searched and never shown."""
    entries[:] = [each for each in entries if not each["location"].endswith(_LISTINGS)]
    own = [each for each in entries if each["location"].partition("#")[0] == url]
    if not own:
        return
    for each in own:  # these are the other pages' titles
        each["text"] = re.sub(r"<p>Related: .*?</p>", "", each["text"])
    prose = " ".join(f"{each['title']} {each['text']}" for each in own)
    words = Counter(_words(html.unescape(re.sub(r"<[^>]*>", " ", prose))))
    own[0]["page"] = " ".join(" ".join([word] * min(count, 4)) for word, count in words.items())
    signposts = meta.get("description", ""), *meta.get("symptoms", ()), meta.get("keywords", "")
    title = _words(html.unescape(own[0]["title"]))
    keywords = [*title, *title, *_words(" ".join(signposts))]
    own[0]["keywords"] = " ".join(form for word in keywords for form in sorted(_forms(word)))


def _words(text: str) -> list[str]:
    return re.findall(r"\w{2,}", text.lower())


def _forms(word: str) -> set[str]:
    """Roughly, with its other endings. The theme's stemmer would report found words as missing."""
    if not word.isalpha() or not 4 <= len(word) <= 12:
        return {word}
    stem = re.sub(r"(?<=...)(ing|ed|es|e|(?<!s)s)$", "", word)
    return {word, *(stem + ending for ending in ("", "e", "s", "es", "ed", "ing"))}
