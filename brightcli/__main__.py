"""`python -m brightcli`."""

from brightcli.cli import main

if __name__ == "__main__":
    main()
