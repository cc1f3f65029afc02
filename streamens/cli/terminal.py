"""Terminal output: tables and notices, with control characters escaped."""

import sys
from collections.abc import Iterable, Sequence

NON_TTY_WIDTH = 200


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with every unprintable character as a Python escape sequence."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_notice(text: str) -> None:
    """Print one line to standard error."""
    print(escape_control_characters(text), file=sys.stderr)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], align_right: bool = False
) -> None:
    """Print a table. `align_right` applies to all columns but the first."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_header=any(header), show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            Text(escape_control_characters(title)),
            justify="right" if align_right and index > 0 else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else NON_TTY_WIDTH).print(table)
