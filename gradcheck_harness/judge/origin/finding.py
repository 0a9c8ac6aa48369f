"""What the evidence says of one rank's first difference, and the words that describe events."""

from dataclasses import dataclass, field, replace

from ...core.failure import Mistake
from ...core.origin import SourceLine
from ...core.wording import at, told_apart
from ...record.probes.events import Operand, ProbeEvent, Setting, Site


@dataclass
class Finding:
    """The eager event at which one rank's runs part, and the evidence on why they do."""

    index: int
    evidence: list[str] = field(default_factory=list)
    lines: list[SourceLine] = field(default_factory=list)
    """The lines that the evidence mentions, besides the event's own."""
    mistake: Mistake | None = None
    subject: str = ""
    """What the mistake concerns, named as the program names it."""
    site: Site = ()
    """The lines that make the mistake, if those are not the event's own."""
    is_received: bool = False
    """Whether the wrong input may have come from another rank."""

    def quote(self, site: Site, caption: str) -> None:
        """Add the line of an event that the evidence mentions."""
        self.lines += [replace(line, caption=caption) for line in site[:1]]


def subject_of(event: ProbeEvent) -> str:
    """Return an event as a sentence names it, such as "`mul`" or "the module"."""
    if event.kind == "exit":
        return "the module"
    if event.kind == "gradient":
        return "the accumulation"
    return "the compiled code" if event.kind == "compiled" else f"`{event.name}`"


def located(event: ProbeEvent) -> str:
    """Return an event with its line, such as "`mul` at train.py:19"."""
    name = f"the module {event.module}" if event.kind == "exit" else subject_of(event)
    return name + at(event.site[0].place if event.site else "")


def input_name(event: ProbeEvent, operand: Operand) -> str:
    """Return what a sentence calls one input of an event."""
    if operand.name:
        return operand.name
    if event.kind == "node":
        return operand.label
    if event.kind == "exit":
        return f"the argument `{operand.label}` of the module"
    return f"an input of {subject_of(event)}"


def form_of(operand: Operand) -> str:
    """Return a tensor's type and shape."""
    return f"{operand.dtype} {list(operand.shape)}"


def both_values(graphed: Setting, eager: Setting) -> tuple[str, str]:
    """Return two values as text, numbers with as many digits as show that they differ."""
    if isinstance(graphed, float) and isinstance(eager, float):
        return told_apart(graphed, eager)
    return str(graphed), str(eager)


def changed(
    ours: tuple[tuple[str, Setting], ...], theirs: tuple[tuple[str, Setting], ...]
) -> dict[str, tuple[str, str]]:
    """Return the graphed and the eager value of each name whose two values differ."""
    graphed = dict(theirs)
    return {
        name: both_values(graphed[name], value)
        for name, value in ours
        if name in graphed and graphed[name] != value and repr(graphed[name]) != repr(value)
    }


def sentence(text: str) -> str:
    """Return a text with a full stop, and with a capital unless it begins with a name."""
    is_word = text.startswith(("the ", "an ", "a "))
    return f"{text[0].upper() if is_word else text[0]}{text[1:]}."
