"""`mnistlm read`."""

import pytest
from helpers.pages import LINES, render_page
from PIL import Image

from mnistlm.visualization.ocr import CHARACTER_COLOR


@pytest.fixture(autouse=True)
def two_page_scan(tmp_path):
    render_page().save(tmp_path / "scan.tif", save_all=True, append_images=[render_page(["42"])])


def test_read_reports_bad_file_and_keeps_other_pages(run_cli_subprocess, tmp_path):
    (tmp_path / "bad.png").write_text("not an image")
    first, second, failure = run_cli_subprocess.json(
        "read", "reader", "scan.tif", "bad.png", "--annotate", "out", status=2
    )
    assert first["source"] == "scan.tif:1"
    assert first["lines"] == LINES
    assert len(first["confidences"]) == len(LINES)
    assert second["lines"] == ["42"]
    assert failure["lines"] == []
    assert "bad.png" in failure["error"]
    character = second["characters"][0]
    assert character.keys() == {"label", "score", "box", "line"}
    with Image.open(tmp_path / "out" / "2-scan.png") as annotated:
        assert annotated.getpixel(character["box"][:2]) == CHARACTER_COLOR


def test_read_prints_source_before_each_page(run_cli_subprocess):
    output_lines = run_cli_subprocess("read", "reader", "scan.tif").stdout.splitlines()
    assert output_lines[-2:] == ["scan.tif:2:", "42"]
