"""Draws Sacramento's house prices from a transformer's forward pass and the exact GP.

ppd-icl demo --plot=sacramento.png
"""

import sys

from ppd_icl.launch import cli

from ppd_icl import files


def define_flags(values: cli.Flags) -> None:
    cli.define(values, "string", "plot", "sacramento.png", "Picture to write.")


def command(values: cli.Flags) -> None:
    files.check_outputs([values.plot])
    from ppd_icl import demo
    from ppd_icl.plots import canvas

    canvas.check_format(values.plot)
    result = demo.run()
    canvas.save(result.figure, values.plot)
    print(f"{result.text}\nThe maps are in {values.plot}.")


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, define_flags, command))
