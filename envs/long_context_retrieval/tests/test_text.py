import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from long_context_retrieval.text import fold, states, tokens

seeded = settings(derandomize=True, database=None, deadline=None)
words = st.lists(st.text("abcfilo", min_size=2, max_size=9), min_size=1, max_size=8)


@seeded
@given(words, st.sampled_from([" ", "\n", "\r\n  ", "\u00a0"]), st.sampled_from(["-\n", "\u00ad"]))
def test_typesetting_does_not_change_the_folded_text(words, space, hyphen):
    typeset = space.join(word[0] + hyphen + word[1:].replace("fi", "\ufb01") for word in words)
    assert fold(typeset.upper()) == fold(" ".join(words))


@seeded
@given(st.integers(-(10**12), 10**12))
def test_every_spelling_of_a_number_is_one_token(value):
    assert tokens(f"{value:,}") == tokens(f"{value}.00") == [str(value)]


@pytest.mark.parametrize(("first", "second"), [("-5", "5"), ("1-2", "12"), ("0.5", "05")])
def test_folding_keeps_what_changes_a_number(first, second):
    assert fold(first) != fold(second)


@pytest.mark.parametrize("text", ["It is 142.", "It is 42.5 now", "It is 0.42", "It is -42"])
def test_part_of_a_number_does_not_state_it(text):
    assert states("It is 42.", "42")
    assert not states(text, "42")
