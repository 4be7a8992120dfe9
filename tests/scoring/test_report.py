import csv
import re
from base64 import b64decode
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.report.comparison import compare
from medvcd_sdk.evaluation.scoring import score

GOLD = np.arange(200) % 2 == 0
# Plain decoding ranks the items fairly well, and says yes too seldom.
LOGITS = np.random.default_rng(0).normal(size=200) + 2 * GOLD - 2.5


def arm(method, logits, **fields):
    return [
        replace(
            Record(
                id=str(n),
                method=method,
                family=method,
                model="model",
                dataset="data",
                image=f"patient-{n // 4}.png",
                kind="yes_no",
                question=f"Question {n}?",
                gold="yes" if GOLD[n] else "no",
                reply="Yes" if logit > 0 else "No",
                choices={"yes": 1 / (1 + np.exp(-logit)), "no": 1 / (1 + np.exp(logit))},
                seconds=1.0,
                new_tokens=2,
            ),
            **fields,
        )
        for n, logit in enumerate(logits)
    ]


def arms_of(*paths, **options):
    [arms] = compare(score(*paths, **options)).values()
    return {each.first.method: each for each in arms}


def sheet(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_only_the_gain_that_a_yes_bias_gives_is_flagged(run_folder):
    records = arm("plain", LOGITS) + arm("leans", LOGITS + 1.5, seconds=2.0)
    arms = arms_of(run_folder(records + arm("sees", 2.0 * GOLD - 1) + arm("same", LOGITS)))
    flags = {name: each.flagged for name, each in arms.items()}
    assert flags == {"plain": [], "leans": ["accuracy", "f1"], "sees": [], "same": []}
    leans = arms["leans"].comparison
    assert leans.differences["accuracy"].low > 0 and leans.differences["auroc"].value == 0
    assert leans.time_ratio == 2 and len(leans.changes) == ((LOGITS > -1.5) & (LOGITS <= 0)).sum()


def test_a_control_has_the_same_search_items_and_seeds(run_folder):
    beams = {"search": "beams=2"}
    records = arm("plain", LOGITS) + arm("alone", LOGITS, search="sample")
    records += arm("plain(num_beams=2)", -LOGITS[:50], family="plain", **beams)
    records += arm("opera", -LOGITS, **beams) + arm("opera", LOGITS, seed=1, **beams)
    arms = arms_of(run_folder(records))
    assert arms["alone"].comparison is None
    assert (arms["opera"].comparison.paired, arms["opera"].comparison.changes) == (50, [])


def test_another_system_sits_in_the_same_table(run_folder, answer_file):
    records = arm("plain", LOGITS[:4])
    rows = [
        {"id": r.id, "image": r.image, "question": r.question, "answer": r.gold} for r in records
    ]
    theirs = answer_file([{"id": r.id, "text": r.gold} for r in records], "rule.jsonl")
    # The run's config gave the dataset another name than its file's.
    arms = arms_of(run_folder(records), theirs, data=answer_file(rows, "iuxray_test.jsonl"))
    assert arms["as given"].first.model == "rule"
    assert arms["as given"].estimates["accuracy"].value == 1


def test_two_runs_share_their_plain_decoding(run_folder):
    first = run_folder(arm("plain", LOGITS) + arm("vcd", LOGITS + 1), constrain=True)
    second = run_folder(arm("plain", LOGITS) + arm("new", -LOGITS), name="new", constrain=True)
    arms = arms_of(first, second)
    assert [len(each.records) for each in arms.values()] == [200] * 3
    assert arms["new"].comparison.paired == 200 and not score(first, second).notes


def test_runs_under_other_settings_are_not_mixed_unawares(run_folder):
    first = run_folder(arm("plain", LOGITS), constrain=True)
    with pytest.raises(InputError, match="constrain was True, now False"):
        score(first, run_folder(arm("plain", LOGITS), name="again", constrain=False))
    [note] = score(first, run_folder(arm("new", LOGITS), name="new", constrain=False)).notes
    assert "constrain was True, now False" in note
    with pytest.raises(InputError, match="answers an item twice"):
        score(first, run_folder(arm("plain", LOGITS, gold="no"), name="other", constrain=True))


def test_a_sweep_is_in_the_order_of_its_values(run_folder):
    names = ["plain", "m(layer=0.25)", "m(layer=0.5)", "m(layer=2)", "m(layer=16)"]
    records = [record for name in names for record in arm(name, LOGITS[:1])]
    assert list(arms_of(run_folder(records))) == names


def test_the_files_agree_and_users_text_stays_text(medvcd, run_folder):
    name = "=<script>|[a](b) $x^$ 5% \\input{a}\n_&"
    records = arm("plain", LOGITS) + arm(name, LOGITS + 1.5, question="@<img src=x>\ud800")
    for method, reply in [("plain", "left"), (name, "left lung")]:
        records += arm(method, [0], id="open", kind="open", gold="left lung", reply=reply)
    folder = run_folder(records)
    medvcd("report", folder)
    html, markdown, latex = (
        (folder / "report" / f"report.{end}").read_text("utf-8") for end in ("html", "md", "tex")
    )
    figures = {(row["method"], row["metric"]): row for row in sheet(folder / "report/report.csv")}
    accuracy = figures["'" + name, "accuracy"]
    assert float(accuracy["value"]) == ((LOGITS > -1.5) == GOLD).mean()
    assert accuracy["yes_shift_explains_gain"] == "True"
    assert float(figures["'" + name, "exact_match"]["vs_plain"]) == 1
    for text in (html, markdown, latex):
        assert f"{100 * float(accuracy['vs_plain']):+.1f}" in text
        assert "a yes-rate shift can explain" in text and "patient-" not in text

    assert not re.search(r"<script|src=x>|https?:", html)
    images = [b64decode(image) for image in re.findall(r"base64,([^\"]+)", html)]
    assert len(images) == 3
    assert all("$x^$" in "".join(ElementTree.fromstring(image).itertext()) for image in images)
    rendered = MarkdownIt().enable("table").render(markdown)
    assert "<td>=&lt;script&gt;|[a](b) $x^$ 5% \\input{a} _&amp;</td>" in rendered
    assert r"5\% \textbackslash{}input\{a\} \_\&" in latex
    assert sheet(folder / "report/changed.csv")[0]["question"].startswith("'@")


def test_a_report_replaces_its_own_files_but_not_the_users(medvcd, answer_file, tmp_path):
    path = answer_file([{"reply": "left", "gold": "left"}])
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(InputError, match="of its own"):
        medvcd("report", path, "--out", tmp_path)
    assert (tmp_path / "report.md").read_text() == "mine"
    assert medvcd("report", path).stdout == medvcd("report", path).stdout
