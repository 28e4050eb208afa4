"""Ids and labels are kept exactly as typed, so two spellings of one name have to be pointed out."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

from probgraph.errors import InputError

_NUMBER = re.compile(r"-?(\d{1,15}|\d{1,3}([, ]\d{3}){1,4})(\.\d*)?(e[-+]?\d+)?")


def lookalike_notes(texts: Iterable[str], what: str) -> list[str]:
    """A note if some texts differ only in case, blanks, a last full stop, or how a letter or number is written."""
    first: dict[Hashable, str] = {}
    pairs = [
        (other, text)
        for text in dict.fromkeys(texts)
        if (other := first.setdefault(_look(text), text)) != text
    ]
    if not pairs:
        return []
    return [
        f"Kept apart {what} that look alike: {len(pairs):,}, such as {_contrast(*pairs[0])}. "
        "If they are one, spell them the same."
    ]


def find_nodes(names: Iterable[str], nodes: Sequence[Hashable], source: object) -> list[Hashable]:
    """The nodes that a file names. Their ids may be numbers, or have accents or blanks in another encoding."""
    exact = {str(node): node for node in nodes} | {node: node for node in nodes if isinstance(node, str)}
    names = list(names)
    if unknown := [name for name in dict.fromkeys(names) if name not in exact]:
        alike: dict[Hashable, list[str]] = {}
        for text in exact:
            alike.setdefault(_look(text), []).append(text)
        for name in unknown:
            near = alike.get(_look(name), [])
            same = [text for text in near if as_shown(text) == as_shown(name)]
            if len(same) != 1:
                hint = f" Compare {_contrast(name, near[0])}." if near else ""
                raise InputError(f"{source}: node {name!r} is not in the graph.{hint}")
            exact[name] = exact[same[0]]
    return [exact[name] for name in names]


def as_shown(text: str) -> str:
    """Equal for texts that no reader could tell apart."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _look(text: str) -> Hashable:
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).strip("\0").removesuffix(".")
    return float(plain.replace(",", "").replace(" ", "")) if _NUMBER.fullmatch(plain) else plain


def _contrast(first: str, second: str) -> str:
    show = ascii if as_shown(first) == as_shown(second) else repr
    return f"{show(first)} and {show(second)}"
