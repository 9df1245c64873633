import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "python" / "src"
BUILD = Path(os.environ["BUILD_DIR"]).resolve()
DEMO = ROOT / "examples" / "python" / "demo.py"


def run(*command, status=0, **options):
    """The command's output, standard error included."""
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run([str(word) for word in command], timeout=1200, **merged, **options)
    assert result.returncode == status, result.stdout[-6000:]
    return result.stdout
