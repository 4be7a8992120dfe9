"""review.html in Chromium, on invented reports and scores."""

import subprocess
from time import perf_counter

import numpy as np
import pytest
from day import FINDINGS, ROWS, Day, read_csv

from medvcd_sdk.evaluation.calibrating.cases import read_cases, truth_of
from medvcd_sdk.evaluation.reviewing import page as writer

MARKUP = '</script><!--<img src=x onerror="alert(1)"> {{ 7 * 7 }} &amp;'


@pytest.fixture
def day(tmp_path):
    return Day(tmp_path)


def listed(page):
    return page.locator("article h2 > bdi").all_inner_texts()


def pressed(page):
    return page.locator("[aria-pressed=true]").all_inner_texts()


def saved(page, day):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path := day.folder / download.value.suggested_filename)
    return path


def test_a_report_stands_beside_its_image_and_is_found_by_its_findings(open_page, day):
    page = open_page(day.verify().page)
    assert listed(page) == ["wrong.png", "missed.png", "right.png", "unknown.png"]
    first = page.locator("article").first
    assert first.locator("mark").all_inner_texts() == ["Cardiomegaly", "Left effusion"]
    assert FINDINGS[2] in first.locator(".omitted").inner_text()
    image, text = (first.locator(part).bounding_box() for part in ("img", ".text"))
    assert (
        image["x"] + image["width"] < text["x"] and text["y"] < image["y"] + image["height"] < 844
    )
    first.locator("img").click()
    assert page.locator("#zoom[open] img").bounding_box()["height"] == 844
    page.keyboard.press("Escape")
    page.select_option("#finding", "pleural effusion")
    assert listed(page) == ["wrong.png", "missed.png"]
    page.fill("#search", "HEART  size")
    page.reload()
    assert listed(page) == ["missed.png"] and "1 of 4 match" in page.inner_text("#count")
    page.fill("#search", "")
    page.select_option("#order", "misses")
    assert listed(page) == ["missed.png", "wrong.png"]
    page.select_option("#finding", "")
    page.select_option("#state", "unjudged")
    assert listed(page) == ["unknown.png"]


def test_marks_by_key_and_mouse_become_a_table_that_calibrate_reads(open_page, day):
    rows = [(*row, f"P{at}") for at, row in enumerate(day.rows)]
    page = open_page(day.verify(day.write(rows, ("image", "report", "patient"))).page)
    # The heart is wrong, the effusion is passed over, the spine is there, and none is large.
    for key in ("j", "n", "j", "y", "y", "Shift+J", "j", "y", "k", "Delete", "e"):
        page.keyboard.press(key)
    assert page.is_visible("#zoom") and pressed(page) == ["Wrong", "Present", "Right"]
    page.keyboard.press("e")
    right = page.locator("article").nth(2).locator("li", has_text="effusion")
    right.get_by_text("Wrong").click()
    page.locator("article").last.get_by_text("Right").dblclick()
    page.select_option("#state", "unmarked")
    assert listed(page) == ["missed.png", "unknown.png"]
    marks = saved(page, day)
    assert [row["patient"] for row in read_csv(marks)] == ["P2", "P0"]
    cases = read_cases(marks, marks, None, {}, None).holdout
    assert [each.source.name for each in cases] == ["wrong.png", "right.png"]
    np.testing.assert_array_equal(
        truth_of(cases, [*FINDINGS, "granuloma"]),
        [[0, np.nan, 1, np.nan], [np.nan, 1, np.nan, np.nan]],
    )


def test_marks_outlast_a_reload_a_second_tab_and_a_new_page(open_page, day):
    page = open_page(day.verify().page)
    other = page.context.new_page()
    other.goto(page.url)
    page.get_by_text("Wrong", exact=True).first.click()
    other.locator("[aria-pressed=true]").wait_for()
    other.get_by_text("Present", exact=True).first.click()
    day.verify(day.write([*day.rows[:2], ("wrong.png", "Cardiomegaly. No mass."), day.rows[3]]))
    page.reload()
    assert pressed(page) == ["Wrong", "Present"]
    assert "ardio" not in page.evaluate("JSON.stringify(localStorage)")
    page.evaluate("confirm = () => true")
    page.click("#forget")
    assert pressed(page) == [] and page.evaluate("localStorage.length") == 0


def test_a_browser_that_keeps_nothing_says_so_and_still_saves(open_page, day):
    page = open_page(day.verify().page)
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error() } }")
    page.get_by_text("Wrong", exact=True).first.click()
    assert page.is_visible("#unkept") and read_csv(saved(page, day))[0]["cardiomegaly"] == "0"


def test_users_text_stays_text(open_page, tmp_path):
    name, report = '=a,"b"<i>.png', f"Cardiomegaly. {MARKUP}"
    day = Day(tmp_path, {name: (report, (0, 0, 0))})
    header = ("image", "report", "id", "patient")
    page = open_page(day.verify(day.write([(name, report, MARKUP, "=cmd")], header)).page)
    assert page.inner_text(".text") == report and MARKUP in page.inner_text("article h2")
    assert listed(page) == [name] and page.locator("img[src=x]").count() == 0
    page.get_by_text("Wrong", exact=True).first.click()
    (row,) = read_csv(marks := saved(page, day))
    assert (row["image"], row["patient"]) == (f"./{name}", "'=cmd")
    assert read_cases(marks, marks, None, {}, None).holdout[0].source == tmp_path / name


@pytest.mark.parametrize("width", [320, 390, 840])
def test_nothing_is_cut_off_on_a_small_screen(open_page, cut_off, day, width):
    rows = [*day.rows, ("absent.png", "Effusion."), ("right.png", "A" * 200)]
    page = open_page(day.verify(day.write(rows)).page, width)
    page.click("summary")
    assert cut_off(page) == []


def test_it_prints_past_the_first_page_with_images_and_marks(
    open_page, printed, program, tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "MOST_EMBEDDED_BYTES", 0)
    day = Day(tmp_path, {f"{n}.png": ROWS["wrong.png"] for n in range(30)})
    page = open_page(day.verify().page)
    page.get_by_text("Wrong", exact=True).first.click()
    text = printed(page)
    assert "30. 29.png" in text and text.count("Wrong") == 1 and "Save marks" not in text
    images = subprocess.check_output([program("pdfimages"), "-list", tmp_path / "printed.pdf"])
    assert images.count(b" jpeg ") == 30 and len(listed(page)) == 25
    page.locator("[data-key]").last.focus()
    page.keyboard.press("j")
    assert listed(page)[0] == "25.png" and page.locator("[data-key]:focus").count() == 1


def test_five_thousand_reports_stay_quick(open_page, day):
    path = day.verify(day.write(day.rows * 1250)).page
    start = perf_counter()
    page = open_page(path)
    page.select_option("#finding", "cardiomegaly")
    page.fill("#page", "100")
    page.press("#page", "Enter")
    assert page.inner_text("article h2").startswith("3726. right.png")
    assert perf_counter() - start < 15 and page.locator("article").count() == 25
