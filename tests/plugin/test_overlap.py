import signal


def test_worlds_overlap_where_allowed_and_end_with_the_run(project):
    process = project.add("overlapping").start(
        "parcheck", "run", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    files = [project.folder / f"endless{world}" for world in (1, 2)]
    project.wait_until(lambda: all(file.exists() for file in files) or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    run = project.finish(process)
    assert [cell["cause"] for cell in run.cells.values()] == ["", "", "crash", *[""] * 5], (
        run.output
    )
    assert run.code == 2 and not project.leftovers()
