import json
import sys
from types import SimpleNamespace

import pytest

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.metrics import clinical, text
from medvcd_sdk.evaluation.metrics.pairs import Pair
from medvcd_sdk.evaluation.metrics.selection import Metrics
from medvcd_sdk.evaluation.scoring import score

REPORTS = [
    {"reply": "Edema and a fracture. No effusion.", "gold": "Edema and effusion."},
    {"reply": "", "gold": "All clear."},
]
LABELS = """Report Impression,Edema,Fracture,Pleural Effusion,No Finding
Edema and a fracture. No effusion.,1.0,1.0,0.0,
edema and  effusion,1.0,,1.0,
All clear.,,,,1.0
"""


def test_overlap_on_a_worked_example(answer_file):
    rows = [{"reply": "small left pleural effusions", "gold": "small right pleural effusion"}]
    found = score(answer_file(rows)).to_json()["open"]
    expected = {"rouge_1": 3 / 4, "rouge_2": 1 / 3, "rouge_l": 3 / 4, "token_f1": 1 / 2}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_copy_scores_one_and_a_blank_zero():
    report = "The lungs are clear. There is no effusion."
    for name, parts in text.overlap([Pair("", report, report), Pair("", "", report)]).items():
        assert parts == [pytest.approx((1, 1)), (0, 1)], name


def test_rouge_has_no_value_for_a_script_it_cannot_read(answer_file):
    found = score(answer_file([{"reply": "肺", "gold": "肺"}])).to_json()["open"]
    assert (found["rouge_l"], found["exact_match"]) == (None, 1)


def test_meteor_on_a_worked_example(monkeypatch):
    no_synonyms = SimpleNamespace(ensure_loaded=lambda: None, synsets=lambda word: [])
    monkeypatch.setattr(text, "wordnet", no_synonyms)
    [(value, _)] = text.meteor([Pair("", "clear lungs", "Clear lung")])["meteor"]
    assert value == pytest.approx(1 - 0.5 * (1 / 2) ** 3)


def test_a_missing_metric_has_a_fix_and_no_value(answer_file, monkeypatch):
    def ensure_loaded():
        raise LookupError

    monkeypatch.setattr(text, "wordnet", SimpleNamespace(ensure_loaded=ensure_loaded))
    for module in ("radeval", "radeval.metrics.RaTEScore.scorer", "bert_score.utils"):
        monkeypatch.setitem(sys.modules, module, None)
    metrics = Metrics(extras=["radgraph", "ratescore", "bertscore"])
    found = score(answer_file(REPORTS), metrics=metrics).to_json()
    assert "nltk.downloader wordnet" in found["missing"]["meteor"]
    assert "[clinical]" in found["missing"]["radgraph"]
    assert len(found["missing"]) == 4 and not found["missing"].keys() & found["open"].keys()


def test_a_blank_reply_gets_zero_without_reaching_radeval(answer_file, monkeypatch):
    def rad_eval(metrics, **options):
        return lambda refs, hyps: {metrics[0]: [0.5] * len(hyps)}

    for name in ("radeval", "RadEval"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(RadEval=rad_eval))
    found = score(answer_file(REPORTS), metrics=Metrics(extras=["radgraph"])).to_json()
    assert found["open"]["radgraph"] == 0.25


def test_ratescore_gives_no_credit_for_naming_nothing(monkeypatch):
    """The stand-in has radeval's two habits: it drops short texts, and gives 0.5 for no entity."""

    def split(texts):
        return [each for each in texts if len(each) > 2], []

    def compute_score(replies, golds):
        said, wanted = (
            [["x"] * ("edema" in each) for each in split(texts)[0]] for texts in (replies, golds)
        )
        return [0.9 if all(both) else 0.5 for both in zip(said, wanted, strict=False)], said, wanted

    stand_in = SimpleNamespace(
        sentence_split=split, RaTEScore=lambda: SimpleNamespace(compute_score=compute_score)
    )
    for name in ("scorer", "utils"):
        monkeypatch.setitem(sys.modules, f"radeval.metrics.RaTEScore.{name}", stand_in)
    expected = {
        Pair("", "No", "edema"): (0, 1),
        Pair("", "", "edema"): (0, 1),
        Pair("", "A nice picture", "edema"): (0, 1),
        Pair("", "edema", "CT"): (0, 0),
        Pair("", "edema", "Axial"): (0, 0),
        Pair("", "", "Axial"): (0, 0),
        Pair("", "mild edema", "edema"): (0.9, 1),
    }
    assert clinical.radeval_metric(list(expected), "ratescore")["ratescore"] == [*expected.values()]
    assert clinical.radeval_metric([Pair("", "CT", "CT")], "ratescore")["ratescore"] == [(0, 0)]


def test_exact_match_keeps_signs_and_only_bleu_keeps_case():
    pairs = [Pair("", "HER2-", "HER2+"), Pair("", ">5 mm", "<5 mm"), Pair("", "Axial", "axial")]
    found = text.overlap(pairs)
    assert [value for value, _ in found["exact_match"]] == [0, 0, 1]
    assert (found["rouge_1"][2], found["bleu"][2]) == ((1, 1), (0, 1))


def test_a_folder_without_weights_is_a_missing_metric(answer_file, tmp_path):
    metrics = Metrics(extras=["bertscore"], bertscore_model=str(tmp_path))
    assert "BERTScore" in score(answer_file(REPORTS), metrics=metrics).missing["bertscore"]


def test_chair_and_recall_from_a_label_file(medvcd, answer_file, tmp_path):
    (tmp_path / "labels.csv").write_text(LABELS)
    result = medvcd("score", answer_file(REPORTS), "--labels", tmp_path / "labels.csv", "--json")
    found = json.loads(result.stdout)["open"]
    assert (found["chair"], found["recall"]) == (1 / 2, 1 / 2)
    assert (found["medheval_chair"], found["medheval_recall"]) == (1 / 3, 1 / 3)


def test_incomplete_or_bad_labels_give_no_number(answer_file, tmp_path):
    metrics = Metrics(labels=[tmp_path / "labels.csv"])
    (tmp_path / "labels.csv").write_text(LABELS.replace("All clear", "Another"))
    assert "lack 1 of the 3" in score(answer_file(REPORTS), metrics=metrics).missing["chair"]
    (tmp_path / "labels.csv").write_text(LABELS.replace("0.0", "2"))
    with pytest.raises(InputError, match="line 2: 'pleural_effusion'"):
        score(answer_file(REPORTS), metrics=metrics)


def test_bertscore_with_a_tiny_random_encoder(tmp_path):
    pytest.importorskip("bert_score")
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "clear", "lungs", "mass"]
    BertTokenizer(
        {word: n for n, word in enumerate(vocabulary)}, model_max_length=32
    ).save_pretrained(tmp_path)
    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 2}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(tmp_path)
    pairs = [Pair("", reply, "clear lungs") for reply in ("clear lungs", "mass", "")]
    same, other, blank = (
        value for value, _ in text.bertscore(pairs, str(tmp_path), 1)["bertscore"]
    )
    assert same == pytest.approx(1) and other < 0.99 and blank == 0
