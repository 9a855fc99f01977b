import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from ongpu.sites import early

        early.guess()
    from ongpu import cli

    cli.main()


if __name__ == "__main__":
    main()
