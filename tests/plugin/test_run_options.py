"""Options, the marker's arguments and the commands, where no rank needs to start."""

import pytest

import parcheck.plugin.assembly  # noqa: F401  (or pytester would unload it after each test)
from parcheck import cli
from parcheck.cli import init
from parcheck.launch import devices, forks


@pytest.fixture(autouse=True)
def no_gpu_and_no_ranks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "torch_built_for", lambda platform: "")
    monkeypatch.setattr(forks.ForkServer, "start", lambda *_, **__: pytest.exit("a rank started"))


def ids(pytester, arguments, *flags):
    pytester.makepyfile(f"import pytest\n@pytest.mark.dist_test({arguments})\ndef test_x(): ...")
    items, _ = pytester.inline_genitems(*flags)
    return [item.name.removeprefix("test_x[").removesuffix("]") for item in items]


@pytest.mark.parametrize(
    "arguments, flags, expected",
    [
        ("", [], ["world2-float32"]),
        ("", ["--parcheck-world=4, 8,4,"], ["world4-float32", "world8-float32"]),
        ("world=3", ["--parcheck-world=4", "--parcheck-dtype=BF16"], ["world3-bfloat16"]),
        (
            "world=[3], dtype='half'",
            ["--parcheck-world=4", "--parcheck-dtype=fp32"],
            ["world4-float16"],
        ),
        ("world=range(1, 3)", [], ["world1-float32", "world2-float32"]),
        ("mesh={'a': 2, 'b': 3}", ["--parcheck-world=4,8"], ["world6-a2xb3-float32"]),
        ("mesh=[{'a': -1}, {'a': 1, 'b': -1}]", [], ["world2-a2-float32", "world2-a1xb2-float32"]),
    ],
)
def test_cases(pytester, arguments, flags, expected):
    assert ids(pytester, arguments, *flags) == expected


def test_config_is_read_and_flags_win(pytester):
    pytester.makepyprojecttoml(
        '[tool.parcheck]\nWorld = [1, 3]\ndtype = "BF16"\nupdate_golden = false'
    )
    assert ids(pytester, "") == ["world1-bfloat16", "world3-bfloat16"]
    assert ids(pytester, "", "--parcheck-world=4") == ["world4-bfloat16"]


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("4", "keywords only"),
        ("worlds=4", "no argument 'worlds' (did you mean 'world'?)"),
        ("world=0", "a whole number from 1 up"),
        ("world=[]", "a whole number from 1 up"),
        ("dtype='int8'", "choose from float32"),
        ("mesh={'a': -1, 'b': -1}", "at most one of them -1"),
        ("world=3, mesh={'a': 2}", "has 2 ranks"),
        ("timeout=-1", "seconds above 0"),
        ("fresh='yes'", "choose from False, True, 'spawn'"),
        ("backend='mpi'", "choose 'gloo', 'nccl', or one for each device"),
        ("backend='cpu:nccl'", "choose 'gloo', 'nccl', or one for each device"),
        ("backend='cuda:nccl,cuda:gloo'", "choose 'gloo', 'nccl', or one for each device"),
        ("eager='yes'", "choose from True, False"),
        ("rng='own'", "choose from 'same', 'per_rank'"),
    ],
)
def test_bad_marker(pytester, arguments, words):
    pytester.makepyfile(f"import pytest\n@pytest.mark.dist_test({arguments})\ndef test_x(): ...")
    result = pytester.runpytest_inprocess("--collect-only")
    assert result.ret == pytest.ExitCode.INTERRUPTED and words in result.stdout.str()
    assert "pluggy" not in result.stdout.str().partition("ERRORS")[2]


def refusal(capsys, *words):
    assert cli.main(words) == pytest.ExitCode.USAGE_ERROR
    (line,) = capsys.readouterr().err.strip().splitlines()
    return line


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--world 0", "bad --world '0': a world is a whole number from 1 up"),
        ("--world 4,x", "bad --world '4,x'"),
        ("--world 1000000", "too large for this machine's memory"),
        ("--dtype bf17", "'bf17': choose from float32 (fp32), float16 (fp16), bfloat16 (bf16)"),
        ("--device tpu", "choose from auto, cpu, cuda"),
        ("--device cuda", "needs a GPU"),
        ("--seed -1", "a whole number from 0"),
        ("--timeout nan", "seconds above 0"),
        ("--preload a/b", "give module names"),
        ("--out /dev/null/reports", "/dev/null/reports"),
    ],
)
def test_bad_flag(capsys, flags, words):
    assert words in refusal(capsys, "run", *flags.split())


@pytest.mark.parametrize(
    "line, words",
    [
        ("wrold = 4", "(did you mean 'world'?): choose from world, dtype"),
        ("dump = 3", "true or false"),
        pytest.param("world = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="nested"),
        pytest.param("world" + ".a" * 2000 + " = 1", "is nested", id="dotted"),
    ],
)
def test_bad_config(tmp_path, capsys, line, words):
    (tmp_path / "pyproject.toml").write_text(f"[tool.parcheck]\n{line}")
    assert words in refusal(capsys, "run")


@pytest.mark.parametrize("command", ["run", "script train.py", "golden list"])
@pytest.mark.parametrize(
    "content, words",
    [
        ("[tool.parcheck]\nworld = 4".encode("utf-16"), "not UTF-8"),
        ("[tool.parcheck]\nworld = 4".encode("utf-16-le"), "line 1"),
        (b"[project]\nname = two words", "line 2"),
    ],
)
def test_an_unreadable_pyproject_is_an_error(tmp_path, capsys, command, content, words):
    (tmp_path / "train.py").touch()
    (tmp_path / "pyproject.toml").write_bytes(content)
    line = refusal(capsys, *command.split())
    assert words in line and str(tmp_path / "pyproject.toml") in line


def test_one_of_several_slurm_tasks_refuses_before_it_writes(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "srun torchrun" in refusal(capsys, "run") and not (tmp_path / "reports").exists()


def run_with_marker(project, arguments, *flags):
    source = f"import pytest\n@pytest.mark.dist_test({arguments})\ndef test_x(): ..."
    (project.folder / "test_x.py").write_text(source)
    return project.run("parcheck", "run", *flags)


@pytest.mark.parametrize(
    "arguments, flags, words",
    [
        ("world=10**6", [], "world 1000000 is too large"),
        ("", ["--debug-rank=2"], "no rank 2 to debug: choose 0 to 1"),
        ("", ["--preload=no_such_module"], "cannot preload 'no_such_module': ModuleNotFoundError"),
    ],
)
def test_refusals_that_wait_for_collection(project, arguments, flags, words):
    run = run_with_marker(project, arguments, *flags)
    assert run.code == pytest.ExitCode.USAGE_ERROR and words in run.output
    assert not run.cells and not project.leftovers()


def test_a_path_that_the_locale_cannot_spell_is_refused_in_a_line(project):
    (project.folder / "test_é.py").write_text(
        "import pytest\n@pytest.mark.dist_test\ndef test(): ..."
    )
    project.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0"}
    run = project.run("pytest")
    assert run.code == pytest.ExitCode.USAGE_ERROR and "set PYTHONUTF8=1" in run.output
    assert "Traceback" not in run.output


def test_exit_code_is_5_when_every_test_was_skipped(project):
    run = run_with_marker(project, "mesh={'a': -1, 'b': 3}")
    assert (run.code, run.cell("test_x")["status"]) == (5, "skip")


def test_init_overwrites_nothing(tmp_path, monkeypatch):
    bundle, home = tmp_path / "bundle", tmp_path / "home"
    for name in ("suites/a/test_a.py", "suites/a/__pycache__/a.pyc", "golden/a.safetensors"):
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        (bundle / name).write_text("bundled")
    (home / "golden").mkdir(parents=True)
    (home / "golden/a.safetensors").write_text("mine")
    monkeypatch.setattr(init, "_bundle", lambda: bundle)
    monkeypatch.chdir(home)
    assert cli.main(["init"]) == 0
    files = {str(f.relative_to(home)): f.read_text() for f in home.rglob("*") if f.is_file()}
    assert files == {"suites/a/test_a.py": "bundled", "golden/a.safetensors": "mine"}
