"""Draws Sacramento's house prices from a transformer's forward pass and the exact GP.

ppd-icl demo --plot=sacramento.png
"""

import dataclasses
import sys

from ppd_icl.launch import cli, outputs


@dataclasses.dataclass(frozen=True)
class DemoFlags(cli.Flags):
    plot: str = cli.flag("sacramento.png", "Picture to write.")


def command(flags: DemoFlags) -> None:
    outputs.check([flags.plot])
    from ppd_icl.experiments import demo
    from ppd_icl.plots import canvas

    canvas.check_format(flags.plot)
    result = demo.run()
    canvas.save(result.figure, flags.plot)
    print(f"{result.text}\nThe maps are in {flags.plot}.")


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
