import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_init_and_run_from_a_wheel(pytester, tmp_path, monkeypatch):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    subprocess.run([*install, tmp_path / "site", ROOT], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    where = pytester.run(sys.executable, "-c", "import parcheck; print(parcheck.__file__)")
    assert where.stdout.str().startswith(str(tmp_path))

    assert pytester.run(sys.executable, "-m", "parcheck", "init").ret == 0
    for folder in ("suites", "golden"):
        own, copied = (
            {
                path.relative_to(root)
                for path in (root / folder).rglob("*.*")
                if path.suffix != ".pyc"
            }
            for root in (ROOT, pytester.path)
        )
        assert copied == own
    run = ["run", "suites/attention", "--world", "2", "--dtype", "bf16", "-k", "golden"]
    assert pytester.run(sys.executable, "-m", "parcheck", *run).ret == 0
