"""`python -m sunglint`, the same as the `sunglint` command."""

from sunglint.cli import main

if __name__ == "__main__":
    main()
