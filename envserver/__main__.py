"""`python -m envserver`: the same as the `envserver` command."""

from envserver.cli.main import main

main()
