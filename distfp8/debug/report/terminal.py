"""Prints the report. Everything goes through `Text`, which rich never reads as markup."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from distfp8.debug.report import tables
from distfp8.debug.report.findings import Findings


def print_report(findings: Findings, top: int) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        # In a file or a pipe, a folded layer name could not be searched for.
        console = Console(highlight=False, width=10_000)

    def text(content: str, style: str = "") -> Text:
        encoded = content.encode(console.encoding, "backslashreplace")
        return Text(encoded.decode(console.encoding), style)

    console.print(text(tables.heading(findings), "dim"))
    for line in tables.verdict(findings):
        console.print(text(line, "" if line.startswith(" ") else "bold"), soft_wrap=True)
    for table in tables.tables(findings, top):
        console.print()
        console.print(text(table.title + ("" if table.rows else ": none"), "bold"))
        if not table.rows:
            continue
        grid = Table(box=None, header_style="dim", pad_edge=False)
        for index, column in enumerate(table.columns):
            grid.add_column(column, justify="left" if index < 2 else "right", overflow="fold")
        for row in table.rows:
            grid.add_row(*map(text, row.cells), style="red" if row.bad else None)
        console.print(grid)
    if notes := tables.notes(findings):
        console.print()
        console.print(text("\n".join(notes), "dim"))
