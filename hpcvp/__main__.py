"""``python -m hpcvp``."""

from hpcvp.cli.main import main

main()
