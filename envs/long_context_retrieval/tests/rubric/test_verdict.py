import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from long_context_retrieval.dataset.rows import read_rows
from long_context_retrieval.rubric.reference import Evidence, Reference
from long_context_retrieval.rubric.verdict import grade

HALF_LIFE = "The final design sets the half-life of a credit to 11 days."
PROTOTYPE = "Our first prototype halved every credit after 30 days"
QUESTION = "How long is the half-life of a credit in Heron?"
FACT = Evidence(path="heron.pdf", page=1, excerpt=HALF_LIFE)


@pytest.fixture(scope="module")
def cite(ids):
    def cite(excerpt=HALF_LIFE, page=1, paper="heron", **changes):
        place = {"document_id": ids[paper], "path": f"{paper}.pdf", "page": page}
        return place | {"excerpt": excerpt} | changes

    return cite


@pytest.fixture(scope="module")
def score(registry):
    def score(*citations, answer="11", wanted="11", evidence=(FACT,), question=QUESTION):
        reference = Reference(question=question, answers=(wanted,), evidence=evidence)
        return grade(json.dumps({"answer": answer, "citations": citations}), reference, registry)

    return score


def test_every_reference_answer_earns_full_marks(contexts, cite, score):
    rows = read_rows(contexts / "tasks")
    assert len(rows) > 20
    for row in rows:
        facts = row.info.evidence
        citations = [cite(fact.excerpt, fact.page, fact.path[:-4]) for fact in facts]
        verdict = score(*citations, answer=row.answer, wanted=row.answer, evidence=facts)
        assert verdict.reward == 1, (row.id, verdict)


@pytest.mark.parametrize(
    "excerpt",
    [
        "The \ufb01nal de-\nsign  sets the half\u2011life\nof a credit to 11 days",
        "half-life of a credit to 11 days",
        f"too slow to follow seasonal topics. {HALF_LIFE}",
    ],
)
def test_typesetting_and_the_exact_span_do_not_matter(cite, score, excerpt):
    assert score(cite(excerpt)).reward == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"excerpt": "The half-life of a credit is 11 days."}, "not on that page"),
        ({"excerpt": " - "}, "not on that page"),
        ({"page": 2}, "not on that page"),
        ({"page": 0}, "does not have"),
        ({"page": 10**30}, "does not have"),
        ({"path": "lantern.pdf"}, "names no document"),
        ({"document_id": "' OR 1 --"}, "names no document"),
        ({"excerpt": PROTOTYPE}, "does not support"),
        ({"excerpt": "11"}, "does not support"),
        ({"excerpt": "The final design sets the half-life of a credit"}, "does not support"),
        ({"excerpt": "The final design sets the half-life of a credit to 1"}, "does not support"),
    ],
)
def test_the_right_answer_earns_nothing_with_a_bad_citation(cite, score, changes, reason):
    verdict = score(cite(**changes))
    assert (verdict.correct, verdict.reward) == (True, 0)
    assert reason in verdict.reason


def test_quoting_a_whole_page_earns_nothing(cite, score, registry):
    verdict = score(cite(registry.page_text(registry.document_at("heron.pdf"), 1)))
    assert verdict.reward == 0
    assert "longer than 600" in verdict.reason


def test_an_answer_needs_a_citation_and_a_citation_needs_the_answer(cite, score):
    assert score().reward == 0
    wrong = score(cite(), answer="30")
    assert (wrong.support, wrong.reward) == (1, 0)


def test_a_good_citation_cannot_carry_false_ones_or_a_spray(cite, score):
    assert score(cite(), cite(PROTOTYPE)).reward == 0.5
    assert score(cite(), cite(page=2)).reward == 0
    spray = score(*[cite()] * 4)
    assert spray.reward == 0
    assert "4 citations are a spray" in spray.reason


def test_each_fact_must_be_cited_and_repeating_one_adds_nothing(cite, score):
    evidence = (FACT, Evidence(path="heron.pdf", page=1, excerpt=PROTOTYPE))
    assert score(cite(), evidence=evidence).reward == 0.5
    assert score(cite(), cite(), evidence=evidence).reward == 0.5
    assert score(cite(), cite(PROTOTYPE), evidence=evidence).reward == 1


@pytest.mark.parametrize("evidence", [(), (Evidence(path="heron.pdf", page=1),)])
def test_with_no_known_sentence_an_excerpt_must_give_the_answer_on_topic(cite, score, evidence):
    assert score(cite(), evidence=evidence).reward == 1
    assert score(cite("the half-life of a credit"), evidence=evidence).reward == 0
    assert score(cite("to 11 days"), evidence=evidence).reward == 0


def test_a_yes_needs_an_excerpt_on_topic_though_none_can_spell_it(cite, score):
    asked = {"question": "Does a credit have a half-life?", "answer": "Yes", "wanted": "yes"}
    assert score(cite(), evidence=(), **asked).reward == 1
    assert score(cite("it runs once every night"), evidence=(), **asked).reward == 0


def test_a_malformed_reply_scores_zero_with_the_reason(registry):
    verdict = grade("11", Reference(question=QUESTION, answers=("11",)), registry)
    assert (verdict.reward, verdict.reason) == (0, "malformed: the reply holds no JSON object")


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, len(HALF_LIFE)), st.text("qxz0179", min_size=1, max_size=3))
def test_no_altered_excerpt_earns_anything(cite, score, position, extra):
    assert score(cite(HALF_LIFE[:position] + extra + HALF_LIFE[position:])).reward == 0
