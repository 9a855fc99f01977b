"""The job: saver.py NAME BYTES. It saves in place, and stalls after BYTES of its second save."""

import os
import sys
import time

WHOLE = b"weights " * 20_000


def main(name: str, cut_at: int) -> None:
    if not os.path.exists("ckpt.pt"):
        with open("ckpt.pt", "wb") as file:
            file.write(WHOLE)
    print("saved", os.environ["ONGPU_ATTEMPT"], flush=True)
    while not os.path.exists(f"/witness/{name}.go"):
        time.sleep(0.1)
    with open("ckpt.pt", "wb", 0) as file:
        file.write(WHOLE[:cut_at])
        print("saving", flush=True)
        time.sleep(600)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
