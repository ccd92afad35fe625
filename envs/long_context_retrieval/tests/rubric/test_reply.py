import pytest

from long_context_retrieval.rubric.reply import MalformedReply, parse_reply

GOOD = '{"answer": "11", "citations": []}'
CITING = '{"answer": "1", "citations": [{"document_id": "d", "path": "p", %s}]}'


@pytest.mark.parametrize(
    "text",
    [
        GOOD,
        f"Here it is:\n```json\n{GOOD}\n```\nDone.",
        f'<think>Perhaps {{"answer": "30"}}</think>{GOOD}',
        '{"answer": 11, "citations": []}',
    ],
)
def test_the_object_is_found_as_models_usually_wrap_it(text):
    assert parse_reply(text).answer == "11"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("  ", "no final reply"),
        ("It is 11.", "no JSON object"),
        (GOOD[:-1], "not valid JSON"),
        (GOOD + GOOD, "more than one JSON object"),
        ('{"answer": "11", "answer": "30", "citations": []}', "a key is repeated"),
        ('{"answer": ["11", "30"], "citations": []}', "answer: Input should be a valid string"),
        ('{"answer": "11"}', "citations: Field required"),
        ('{"answer": "11", "citations": [], "or": "30"}', "or: Extra inputs"),
        ('{"answer": "\\ud800", "citations": []}', "not valid JSON"),
        (CITING % '"page": true, "excerpt": "x"', "citations.0.page"),
        (CITING % '"page": 1', "citations.0.excerpt: Field required"),
        pytest.param('{"a":' + "[" * 40_000, "not valid JSON", id="deep"),
        pytest.param(GOOD + " " * 50_000, "longer than 50,000", id="long"),
    ],
)
def test_a_malformed_reply_is_refused_with_its_reason(text, reason):
    with pytest.raises(MalformedReply, match=reason):
        parse_reply(text)
