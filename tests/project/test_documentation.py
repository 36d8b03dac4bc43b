import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_examples_pass(pytester):
    """Each Python block that defines a dist test, as a file of its own."""
    examples = {
        f"test_{page.stem.lower()}_{number}": block
        for page in PAGES
        for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
        if "@dist_test" in block
    }
    assert "test_readme_0" in examples
    pytester.makepyfile(**examples)
    result = pytester.run(sys.executable, "-m", "parcheck", "run")
    assert result.ret == 0
    matrix = (pytester.path / "reports/matrix.csv").read_text()
    assert all(f"{name}.py" in matrix for name in examples) and ",weak," not in matrix


def test_the_script_tutorial_prints_what_it_shows(pytester):
    script, tutorial = pytester.path / "train.py", (ROOT / "docs/tutorials/script.md").read_text()
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    codes = []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", tutorial, re.S):
        if kind == "python":
            script.write_text(block)
        elif kind == "diff":
            subprocess.run([*git, "add", script], check=True)
            subprocess.run([*git, "commit", "--quiet", "--message=Save"], check=True)
            old, new = ("\n".join(re.findall(rf"^[{sign}](.*)", block, re.M)) for sign in "-+")
            script.write_text(script.read_text().replace(old, new))
        else:
            command, shown = block.removeprefix("$ ").split("\n", 1)
            result = pytester.run(sys.executable, "-m", *shlex.split(command), timeout=600)
            printed = " ".join(result.stdout.str().split())
            assert [
                line for line in shown.splitlines() if " ".join(line.split()) not in printed
            ] == []
            codes.append(result.ret)
    assert codes == [1, 0, 1]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {path}#{anchor}")
    assert broken == []
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
