"""Checks Tilewire's results, and times it beside its peers. Run `python -m bench --help`."""
