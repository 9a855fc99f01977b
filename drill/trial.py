"""The job: trial.py NAME LINES PAUSE STATUS. It also reports to a witness that ongpu knows not."""

import os
import sys
import time

PIECE = 20_000  # bytes of its output, for each line


def piece(name: str, number: int) -> bytes:
    return f"{name} {number} ".encode().ljust(PIECE, b"x")


def main(name: str, lines: int, pause: float, status: int) -> None:
    witness = os.open(f"/witness/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.write(witness, b"start\n")
    output = os.open("model.bin", os.O_WRONLY | os.O_CREAT)
    for number in range(lines):
        print("out", number, "x" * 500, flush=True)
        print("err", number, file=sys.stderr, flush=True)
        left = piece(name, number)
        while left:
            try:
                left = left[os.write(output, left) :]
            except OSError:  # the disk is full
                time.sleep(0.2)
        time.sleep(pause)
    os.write(witness, b"end\n")
    sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
