import pytest

from distrl.core.episode_stats import MatchResult
from distrl.core.errors import ProtocolError
from distrl.transport.messages import EvalResult, Failure, Hello, Refusal
from distrl.transport.wire import decode, encode


@pytest.mark.parametrize("tally", [None, MatchResult(3, 0, 1)])
def test_an_evaluation_result_crosses_the_wire(tally):
    result = EvalResult(4, 0.5, 0.1, 0, tally)
    assert EvalResult.from_message(decode(encode(result.to_message(7)))) == (7, result)


@pytest.mark.parametrize("counts", [(0, 0, 0), (1, 2), (1, -1, 1), (1, 0.5, 1), (1, "2", 3)])
def test_a_tally_that_is_not_of_games_is_refused(counts):
    with pytest.raises(ProtocolError, match="tally"):
        EvalResult.from_message(EvalResult(4, 0.5, 0.1, 0, counts).to_message(7))


@pytest.mark.parametrize(
    ("sent", "kind", "fields"),
    [
        (Hello("é"), "hello", {"name": "é"}),
        (Failure("é"), "failure", {"text": b"\xc3\xa9"}),
        (Refusal("é"), "refusal", {"reason": "é"}),
    ],
)
def test_a_text_crosses_the_wire_under_the_names_that_released_peers_read(sent, kind, fields):
    received = decode(encode(sent.to_message()))
    assert (received.kind, received.fields, sent.from_message(received)) == (kind, fields, sent)
