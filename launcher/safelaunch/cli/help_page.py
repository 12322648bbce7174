"""`--help`."""

import inspect
import itertools

from rich.console import Console as Terminal
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from safelaunch.cli.options import Options, flags

USAGE = "Usage: safelaunch [OPTIONS] SCRIPT [ARGUMENTS]..."


def show() -> None:
    terminal = Terminal(highlight=False, markup=False, emoji=False)
    terminal.print(USAGE, style="bold")
    terminal.print(f"\n{inspect.getdoc(Options)}\n")
    for title, group in itertools.groupby(flags(), lambda flag: flag.declared.panel):
        names = Column(style="bold cyan", no_wrap=True)
        values = Column(style="yellow", no_wrap=True)
        table = Table.grid(names, values, Column(overflow="fold"), padding=(0, 2))
        for flag in group:
            default = f" [default: {flag.default}]" if flag.shows_default else ""
            meaning = Text.assemble(flag.declared.help, (default, "dim"))
            table.add_row(flag.usage, flag.declared.metavar, meaning)
        terminal.print(Panel(table, title=Text(title), title_align="left", border_style="dim"))
