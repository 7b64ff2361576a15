import dataclasses
import errno
import math
import os

import pytest

from narrowbit._quality.reports import Report, check_report_path
from narrowbit._quality.results import Metric


def test_a_report_is_true_only_if_every_case_passed(text_case, image_case, broken_case):
    assert Report([text_case]).passed is True
    assert Report(iter([text_case, text_case]))
    assert not Report([text_case, image_case])
    assert not Report([broken_case, text_case])


def test_no_cases_is_not_a_pass():
    with pytest.raises(ValueError, match="at least one case"):
        Report([])


@pytest.mark.parametrize(
    ("metric", "reason"),
    [
        (Metric("kl", "KL", 0.25, limit=0.05), "KL is 0.2500, above the limit of 0.05"),
        (Metric("kl", "KL", 0.0500004, limit=0.05), "KL is 0.0500004, above the limit of 0.05"),
        (Metric("kl", "KL", 3e-9, limit=0), "KL is 3.00e-09, above the limit of 0"),
        (Metric("kl", "KL", math.inf, limit=1), "KL is inf, above the limit of 1"),
        (Metric("kl", "KL", math.nan, limit=0.05), "KL is not a number"),
        (Metric("kl", "KL", 0.01), "no figure has a limit, so nothing was judged"),
    ],
)
def test_a_failed_assert_gives_the_reason(text_case, metric, reason):
    report = Report([dataclasses.replace(text_case, metrics=(metric,))])
    with pytest.raises(AssertionError) as raised:
        assert report
    assert str(raised.value) == f"assert <Report FAIL: {reason} (case smol_int8)>"


def test_rounding_never_lifts_a_passing_figure_over_its_limit(text_case):
    metric = Metric("ratio", "Ratio", 1.000052, limit=1.00006)
    assert "1.00005  1.00006  PASS" in str(
        Report([dataclasses.replace(text_case, metrics=(metric,))])
    )


def test_figures_are_looked_up_by_key(text_case, suite):
    assert Report([text_case])["kl_mean"] == 0.0123
    assert suite["fp8_flux", "lpips"] == 0.2625
    for key, hint in [
        ("lpips", "'smol_int8', 'fp8_flux', 'wan'"),
        (("flux", "lpips"), "'smol_int8', 'fp8_flux', 'wan'"),
        (("fp8_flux", "kl_mean"), "'lpips', 'psnr'"),
        (("wan", "lpips"), "no such folder"),
    ]:
        with pytest.raises(KeyError, match=hint):
            suite[key]


def test_a_path_is_checked_without_creating_anything(suite, tmp_path):
    path = tmp_path / "new" / "folder" / "gate.JSON"
    check_report_path(path)
    assert not os.listdir(tmp_path)
    suite.save(path)
    assert path.read_text() == suite.to_json() + "\n"
    assert os.listdir(path.parent) == ["gate.JSON"]


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("gate.pdf", ValueError, r"\.md, \.json, \.xml, \.html"),
        ("gate", ValueError, "must end in"),
        ("folder.md", OSError, "not a plain file"),
        ("file/below/gate.md", OSError, "Not a directory"),
        ("x" * 300 + ".md", OSError, "too long"),
    ],
    ids=["suffix", "no suffix", "folder", "under a file", "long name"],
)
def test_the_check_refuses_what_saving_would(suite, tmp_path, name, error, cause):
    (tmp_path / "folder.md").mkdir()
    (tmp_path / "file").touch()
    for attempt in (check_report_path, suite.save):
        with pytest.raises(error, match=cause):
            attempt(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "folder.md"]


def test_a_full_disk_leaves_the_old_report(suite, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "gate.md"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"gate\.md: No space left"):
        suite.save(path)
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["gate.md"]


def test_links_and_permissions_are_as_after_a_plain_write(suite, tmp_path):
    plain, new, link = (tmp_path / name for name in ("plain.md", "new.md", "link.md"))
    plain.touch()
    suite.save(new)
    assert new.stat().st_mode == plain.stat().st_mode
    plain.chmod(0o640)
    link.symlink_to(plain)
    suite.save(link)
    assert link.is_symlink()
    assert plain.read_text() == new.read_text()
    assert plain.stat().st_mode & 0o777 == 0o640
