from hypothesis import given, settings
from hypothesis import strategies as st

from long_context_retrieval.output import Output


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.text("ab\n\u00e9", min_size=30, max_size=120), max_size=8), st.integers(100, 300)
)
def test_output_keeps_both_ends_within_its_limit(pieces, limit):
    output, whole = Output(limit), "".join(pieces)
    for piece in pieces:
        output.write(piece)
    shown = str(output)
    assert len(shown) == min(len(whole), limit)
    assert (shown[:15], shown[-15:]) == (whole[:15], whole[-15:])
    assert (shown == whole) == (len(whole) <= limit)
