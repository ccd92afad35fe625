import pytest

from long_context_retrieval.rubric.reference import Evidence, Reference


def accepts(wanted, given):
    fact = Evidence(path="p", page=1, excerpt="It takes 37 milliseconds or 94 at worst.")
    reference = Reference(question="How many ms does it take?", answers=(wanted,), evidence=(fact,))
    return reference.accepts(given)


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        ("8,640", "8640"),
        ("0.85", ".850"),
        ("62", "62%"),
        ("37", "37 milliseconds"),
        ("37", "37ms"),
        ("Lazarette", "The lazarette."),
        ("re-ranker", "reranker"),
        ("<-", "<-"),
    ],
)
def test_another_spelling_of_the_answer_is_right(wanted, given):
    assert accepts(wanted, given)


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        ("37", ""),
        ("37", "-37"),
        ("37", "3.7"),
        ("37", "3 7"),
        ("37", "37 or 94"),
        ("37", "37 milliseconds or 94"),
        ("37", "37 million"),
        ("37", "not 37"),
        ("Lazarette", "Lazarette, Dredger"),
        ("C++", "C"),
        ("4.2.1", "4.2.10"),
        ("<-", "->"),
    ],
)
def test_a_near_miss_or_a_list_of_candidates_is_wrong(wanted, given):
    assert not accepts(wanted, given)
