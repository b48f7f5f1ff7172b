from support import ROOT, made_up_run, python


def test_the_shipped_records_pass():
    done = python("-m", "pagelocked", "check", cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_a_false_claim_in_a_given_record_fails_with_its_numbers(demo):
    mine = demo.write_record(demo.root / "mine.json", [made_up_run(fast=4)] * 3)
    done = demo.pagelocked("check", mine)
    assert done.returncode == 1
    assert "is false in mine.json (fast at 1 MiB: 4.0 GB/s; slow at 1 MiB: 5.0 GB/s)" in done.stdout
    assert demo.pagelocked("check").returncode == 0


def test_a_failed_example_fails_and_its_reason_stays_text(demo):
    demo.write_record(demo.shipped, [], outcome="failed", reason="[/bold]\x1b[2J")
    done = demo.pagelocked("check")
    assert done.returncode == 1
    assert "[/bold] [2J" in done.stdout


def test_only_a_release_fails_on_a_stale_result(demo):
    old = demo.write_record(demo.root / "old.json", [made_up_run(fast=1)] * 3, fingerprint="0")
    assert demo.pagelocked("check", old).returncode == 0
    done = demo.pagelocked("check", "--release", old)
    assert done.returncode == 1
    assert "questions/demo.md: stale in old.json" in done.stdout


def test_not_applicable_is_no_failure(demo):
    mine = demo.write_record(demo.root / "mine.json", [], outcome="not applicable", reason="No.")
    assert demo.pagelocked("check", mine).returncode == 0


def test_a_readers_record_without_tests_gets_one_line_about_them(demo):
    demo.add_snippet()
    done = demo.pagelocked("check", demo.write_record(demo.root / "mine.json"))
    assert done.returncode == 0
    assert done.stdout.count("no GPU test or code block was run") == 1
    assert "speed" not in done.stdout
