import subprocess
import sys
from pathlib import Path

from tests.support.tools import unavailable

SCORE = Path(__file__).resolve().parents[3] / "shared" / "tools" / "score"


def test_real_logs_are_read_exactly_and_none_is_falsely_green():
    if not SCORE.exists():
        unavailable(f"{SCORE} is missing")
    done = subprocess.run([sys.executable, SCORE, "logs"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
