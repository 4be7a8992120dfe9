"""`python -m medvcd_sdk` is the `medvcd` command."""

from medvcd_sdk.cli import main

if __name__ == "__main__":
    main()
