"""python -m bench [MEASURE...], with the lab up. Exits with 1 if a target is missed."""

import sys

from bench import harness, launch

MEASURES = launch.MEASURES

if unknown := set(sys.argv[1:]) - MEASURES.keys():
    sys.exit(f"there is no {min(unknown)}; the measures are {', '.join(MEASURES)}")
for name in sys.argv[1:] or MEASURES:
    MEASURES[name]()
sys.exit("\n".join(("missed:", *harness.missed)) if harness.missed else 0)
