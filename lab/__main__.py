"""python -m lab images | up | down | enter NODE [COMMAND...] | (crash | boot | renew) NODE"""

import os
import sys

from lab import control, nodes
from lab.layout import NODES
from lab.shell import STATE, LabError


def main(words: list[str]) -> None:
    match words:
        case ["up"]:
            control.up()
            print(f'The lab is up. Try:\n  export PATH="{STATE}/bin:$PATH"')
            print("  ongpu site add alpha --ssh alpha")
        case ["images"]:
            control.build_images()
        case ["down"]:
            control.down()
        case ["enter", name, *command] if name in NODES:
            os.execvp("nsenter", [*nodes.enter(name), *(command or ["bash", "-l"])])
        case ["crash", name] if name in NODES:
            nodes.stop(name)
        case ["boot", name] if name in NODES:
            control.boot(name)
        case ["renew", name] if name in NODES:
            control.renew(NODES[name][0])
        case _:
            raise LabError(f"usage: {__doc__}\nnodes: {', '.join(NODES)}")


try:
    main(sys.argv[1:])
except LabError as error:
    sys.exit(f"lab: {error}")
