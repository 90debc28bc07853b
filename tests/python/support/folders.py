"""Where the tests find the files of the checkout."""

from pathlib import Path

SUPPORT = Path(__file__).parent
JOBS = SUPPORT / "jobs"
TESTS = SUPPORT.parent
ROOT = TESTS.parents[1]
EXAMPLES = ROOT / "examples"
