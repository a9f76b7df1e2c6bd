"""The command line: arguments and messages, and no logic."""
